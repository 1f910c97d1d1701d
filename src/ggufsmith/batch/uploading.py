"""Sends a model's folder to the Hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

from ggufsmith.base.errors import OutputError
from ggufsmith.base.progress import log, progress_is_shown
from ggufsmith.base.waiting import interruptibly
from ggufsmith.batch.job import JobModel
from ggufsmith.convert.hub import hub_bars
from ggufsmith.formats.gguf_reader import SHARD_SUFFIX


@contextmanager
def _sending(repo: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.HFValidationError as error:
        raise OutputError(
            f"{repo!r} cannot name a repository", 'Set repo = "you/Model-GGUF" in the job.'
        ) from error
    except Exception as error:  # the HTTP client differs between versions, and so do its errors
        cause: BaseException = error
        while cause.__cause__ and not hasattr(cause, "response"):
            cause = cause.__cause__
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403) or isinstance(error, errors.LocalTokenNotFoundError):
            raise OutputError(
                f"{constants.ENDPOINT} refuses the token for {repo}"
                if status
                else "no token for the Hub is set",
                "Run `hf auth login`, with a token that may write there.",
            ) from error
        said = (
            f"HTTP status {status}"
            if status
            else str(cause).strip().partition("\n")[0] or type(cause).__name__
        )
        raise OutputError(
            f"the upload to {repo} stopped: {said}",
            "Run the same command again, which sends only what is missing.",
        ) from error


def with_repository(model: JobModel) -> JobModel:
    """Creates it if need be, so that a token is refused before the long work. Its name then has its owner."""
    from huggingface_hub import create_repo, repo_info

    with _sending(model.repo):
        made = create_repo(model.repo, token=True, private=model.private or None, exist_ok=True)
        is_exposed = model.private and not repo_info(made.repo_id).private
    if is_exposed:
        raise OutputError(
            f"the job says private, but {made.repo_id} is public", "Change one, or name another repo."
        )
    return replace(model, repo=made.repo_id)


def upload(folder: Path, names: Sequence[str], repo: str) -> None:
    """Each model is a commit, with all of its shards, and the card comes last. The library skips what the Hub
    has already."""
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
