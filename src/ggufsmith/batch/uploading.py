"""Sends a model's folder to the Hub, and finds out before the long work whether the Hub will take it."""

import glob
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path

from ggufsmith.base.errors import OutputError
from ggufsmith.base.progress import log, progress_is_shown
from ggufsmith.base.waiting import interruptibly
from ggufsmith.batch.front_matter import one_line
from ggufsmith.batch.planning import ModelPlan
from ggufsmith.convert.hub import hub_bars, hub_commit
from ggufsmith.formats.gguf_reader import SHARD_SUFFIX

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
            f"{repo!r} cannot name a repository", 'Set repo = "you/Model-GGUF" in the job.'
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


def check_repository(plan: ModelPlan) -> str:
    """Gives the repository's id with its owner, and creates nothing.

    It refuses a bad token, and a repository that the token may not write to or that has the wrong visibility.
    """
    from huggingface_hub import auth_check, errors, repo_info, whoami

    repo = plan.model.repo
    with _sending(repo):
        user = whoami(token=True)["name"]
        repo = repo if "/" in repo else f"{user}/{repo}"
    with _sending(repo):
        try:
            is_private = repo_info(repo).private
        except errors.RepositoryNotFoundError:
            return repo
        auth_check(repo, write=True)
    if not is_private and must_be_private(plan):
        cause = "the job says private" if plan.model.private else "its source is not known to be public"
        raise OutputError(
            f"{repo} is public, but {cause}",
            "Make the repository private, name another `repo`, or publish with `private = false`.",
        )
    if is_private and plan.model.private is False:
        raise OutputError(
            f"{repo} is private, but the job says `private = false`",
            "Make the repository public in its settings, or drop that key.",
        )
    return repo


def create_repository(plan: ModelPlan) -> None:
    """Creates the model's repository on the Hub.

    For a public source, the owner's default visibility holds unless the job states one.
    """
    from huggingface_hub import create_repo

    private = True if must_be_private(plan) else plan.model.private
    with _sending(plan.model.repo):
        create_repo(plan.model.repo, token=True, private=private, exist_ok=True)


def upload(folder: Path, names: Sequence[str], repo: str) -> None:
    """Sends those files of a folder to a repository.

    Each model is a commit, with all of its shards, and the card comes last. The library skips what the Hub
    has already.
    """
    from huggingface_hub import CommitOperationAdd, create_commit

    models = groupby(
        sorted(name for name in names if name.endswith(".gguf")), partial(SHARD_SUFFIX.sub, ".gguf")
    )
    commits = {name: [*shards] for name, shards in models}
    commits["the card"] = [name for name in names if not name.endswith(".gguf")]
    for title, files in commits.items():
        log.info(f"uploading {title} to {repo}")
        with _sending(repo), hub_bars(progress_is_shown()):
            operations = [CommitOperationAdd(name, folder / name) for name in files]
            interruptibly(partial(create_commit, repo, operations, commit_message=f"Upload {title}"))


def upload_command(plan: ModelPlan, names: Sequence[str]) -> str:
    """The `hf upload` line for a run that does not upload."""
    listed = (word for name in names for word in ("--include", glob.escape(name)))
    private = ["--private"] if must_be_private(plan) else []
    return shlex.join(["hf", "upload", plan.model.repo, str(plan.folder), ".", *listed, *private])
