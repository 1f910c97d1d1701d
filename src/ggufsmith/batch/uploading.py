"""Sends a model's folder to the Hub, and finds out before the long work whether the Hub will take it."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby

from ggufsmith.base.digests import file_digest
from ggufsmith.base.errors import OutputError
from ggufsmith.base.progress import log, progress_is_shown
from ggufsmith.base.system.shells import command_line
from ggufsmith.base.waiting import interruptibly
from ggufsmith.batch.front_matter import one_line
from ggufsmith.batch.inventory import Item
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.convert.hub import hub_bars, hub_commit
from ggufsmith.formats.gguf_reader import read_gguf_file, unsharded_name

_LOG_IN = "Run `hf auth login`, with a token that may write there."
_AGAIN = "Run the same command again, which sends only what is missing."
_SECONDS_FOR_AN_ANSWER = 10


def _refusal(repo: str, error: BaseException) -> OutputError:
    """A failed request, in the server's own words where it gave any."""
    from huggingface_hub import constants

    while error.__cause__ and not hasattr(error, "response"):
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is None:
        return OutputError(f"the upload to {repo} stopped: {one_line(str(error)) or repr(error)}", _AGAIN)
    words = one_line(getattr(error, "server_message", None) or "")
    said = f"{words} (HTTP status {status})" if words else f"HTTP status {status}"
    if status == 401:
        return OutputError(f"{constants.ENDPOINT} refuses the token for {repo}: {said}", _LOG_IN)
    if status in (400, 402, 403, 413, 422):
        return OutputError(
            f"{constants.ENDPOINT} refuses the upload to {repo}: {said}",
            "Mend what it names, and run the same command again. `hf auth login` changes the token.",
        )
    return OutputError(f"the upload to {repo} stopped: {said}", _AGAIN)


@contextmanager
def _sending(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise OutputError(
            f"{repo!r} cannot name a repository",
            "Give one as in --repo you/Model-GGUF, or as `repo` in a job.",
        ) from error
    except errors.LocalTokenNotFoundError as error:
        raise OutputError("no token for the Hub is set", _LOG_IN) from error
    except Exception as error:  # the HTTP client differs between versions, and so do its errors
        raise _refusal(repo, error) from error


def _is_open_to_all(repo: str) -> bool:
    """Whether anyone can download a model. Without the Hub's answer, that is not known."""
    from huggingface_hub import model_info

    with suppress(Exception):  # the HTTP client differs between versions, and so do its errors
        info = model_info(repo, token=False, timeout=_SECONDS_FOR_AN_ANSWER)
        return not (info.private or info.gated)
    return False


def must_be_private(plan: ModelPlan) -> bool:
    """What the job says, or else whether any of the model's weights are local, private or gated."""
    if plan.model.private is not None:
        return plan.model.private
    repos = set()
    for file in plan.source.files:
        origin = hub_commit(file)
        if not origin:
            return True
        repos.add(origin[0])
    return not all(map(_is_open_to_all, repos))


def check_card(plan: ModelPlan, card: str) -> None:
    """Has the Hub check a card's front matter, as it will when the card is sent after the weights."""
    from huggingface_hub import RepoCard
    from yaml import YAMLError

    with _sending(plan.model.repo):
        try:
            RepoCard(card).validate()
            return
        except (ValueError, YAMLError) as error:
            complaint = one_line(str(error))
    raise OutputError(
        f"the Hub would refuse the card of {plan.model.name}: {complaint}",
        "Correct that in the source's README.md or, for a licence, with "
        f'set = ["general.license=other"] in the job. If you wrote it in {plan.folder / "README.md"}, '
        "correct it there.",
    )


class Account:
    """The user whose token is set, which must be a valid one. It asks the Hub once about each repository."""

    def __init__(self, first_repo: str) -> None:
        from huggingface_hub import whoami

        with _sending(first_repo):
            self._user = whoami(token=True)["name"]
        self._checksums: dict[str, dict[str, str]] = {}

    def full_id(self, repo: str) -> str:
        return repo if "/" in repo else f"{self._user}/{repo}"

    def checksums(self, repo: str) -> dict[str, str]:
        repo = self.full_id(repo)
        if repo not in self._checksums:
            self._checksums[repo] = _checksums_on_the_hub(repo)
        return self._checksums[repo]


def _checksums_on_the_hub(repo: str) -> dict[str, str]:
    """The SHA-256 of each large file at the top of a repository, which need not exist."""
    from huggingface_hub import errors, list_repo_tree
    from huggingface_hub.hf_api import RepoFile

    absent = errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.EntryNotFoundError
    with _sending(repo), suppress(*absent):
        files = (entry for entry in list_repo_tree(repo, token=True) if isinstance(entry, RepoFile))
        return {file.path: file.lfs.sha256 for file in files if file.lfs}
    return {}


def check_repository(plan: ModelPlan) -> None:
    """Refuses a repository that the token may not write to, or that has the wrong visibility."""
    from huggingface_hub import auth_check, errors, repo_info

    repo = plan.model.repo
    with _sending(repo):
        try:
            is_private = repo_info(repo).private
        except errors.RepositoryNotFoundError:
            return
        auth_check(repo, write=True)
    if not is_private and must_be_private(plan):
        cause = "the job says private" if plan.model.private else "its source is not known to be public"
        raise OutputError(
            f"{repo} is public, but {cause}",
            "Make the repository private, name another `repo`, or publish with `private = false` "
            "(--no-private).",
        )
    if is_private and plan.model.private is False:
        raise OutputError(
            f"{repo} is private, but the job says `private = false`",
            "Make the repository public in its settings, or drop that key.",
        )


def create_repository(plan: ModelPlan) -> None:
    """Creates the model's repository on the Hub.

    For a public source, the owner's default visibility holds unless the job states one.
    """
    from huggingface_hub import create_repo

    private = True if must_be_private(plan) else plan.model.private
    with _sending(plan.model.repo):
        create_repo(plan.model.repo, token=True, private=private, exist_ok=True)


def _commit(plan: ModelPlan, title: str, names: Sequence[str]) -> None:
    """Sends the files that the Hub is not known to have. The library skips any others that it has."""
    from huggingface_hub import CommitOperationAdd, create_commit

    repo = plan.model.repo
    paths = (plan.folder / name for name in names)
    new = [path for path in paths if path.exists() and plan.on_hub.get(path.name) != file_digest(path)]
    if new:
        log.info(f"uploading {title} to {repo}")
        with _sending(repo), hub_bars(progress_is_shown()):
            operations = [CommitOperationAdd(path.name, path) for path in new]
            interruptibly(partial(create_commit, repo, operations, commit_message=f"Upload {title}"))


def upload(plan: ModelPlan, names: Sequence[str]) -> None:
    """Sends those files of a model's folder. Each model is a commit, and the card comes last."""
    ggufs = sorted(name for name in names if name.endswith(".gguf"))
    for title, shards in groupby(ggufs, unsharded_name):
        _commit(plan, title, [*shards])
    _commit(plan, "the card", [name for name in names if not name.endswith(".gguf")])


def upload_and_delete(plan: ModelPlan, item: Item) -> None:
    """Sends a model file, and deletes it once the Hub states its checksum. A shard without tensors stays."""
    shards = [path for path in item.files if path.suffix == ".gguf"]
    deletable = [path for path in shards if path.exists() and read_gguf_file(path).tensors]
    _commit(plan, unsharded_name(shards[0].name), [path.name for path in shards])
    if not deletable:
        return
    plan.on_hub.update(_checksums_on_the_hub(plan.model.repo))
    for path in deletable:
        if plan.on_hub.get(path.name) != file_digest(path):
            raise OutputError(
                f"{plan.model.repo} does not state the checksum of {path.name}, so it is kept", _AGAIN
            )
        path.unlink()


def upload_command(plan: ModelPlan, names: Sequence[str]) -> str:
    """The `hf upload` line for a run that does not upload."""
    listed = (word for name in names for word in ("--include", glob.escape(name)))
    private = ["--private"] if must_be_private(plan) else []
    return command_line(["hf", "upload", plan.model.repo, str(plan.folder), ".", *listed, *private])
