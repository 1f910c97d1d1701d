"""Models on the Hugging Face Hub. Only the files that conversion reads are downloaded."""

import errno
import glob
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ggufsmith.base.errors import InputError
from ggufsmith.base.progress import progress_is_shown
from ggufsmith.base.waiting import interruptibly

if TYPE_CHECKING:
    from huggingface_hub.hf_api import RepoFile

_CONFIGS = "config.json", "adapter_config.json"


@contextmanager
def hub_bars(shown: bool) -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    with ExitStack() as stack:
        if not shown and not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        yield


def _explained(error: BaseException) -> tuple[str, str]:
    """Why a request failed, and what to do. The library wraps the first failure in one about its cache."""
    from huggingface_hub import constants, errors

    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    local = "or give the folder of a copy on this machine."
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, and the cache lacks it", f"Unset that variable, {local}"
    if status := getattr(getattr(error, "response", None), "status_code", None):
        hint = (
            "Run `hf auth login`, with a token that may read it,"
            if status in (401, 403)
            else "Try again later,"
        )
        return f"{constants.ENDPOINT} answers with HTTP status {status}", f"{hint} {local}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return (
            f"cannot write to {constants.HF_HUB_CACHE}: {error.strerror}",
            "Fix that, or set HF_HUB_CACHE to another folder.",
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return cause, f"Check the network, and that it reaches {constants.ENDPOINT}, {local}"


@dataclass(frozen=True)
class HubModel:
    id: str
    revision: str | None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.id} is a gated model",
                f"Accept its terms at https://huggingface.co/{self.id}, then run `hf auth login`.",
            ) from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{self.id} has no revision {self.revision}", "Check --revision.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise InputError(
                f"{self.id} is not a file, a folder or a model on the Hub",
                "Check the spelling. For a private model, run `hf auth login`.",
            ) from error
        except Exception as error:  # the HTTP client differs between versions, and so do its errors
            cause, hint = _explained(error)
            raise InputError(
                f"{self.id} is not a file or a folder, and cannot be fetched from the Hub: {cause}", hint
            ) from error

    def _snapshot(self, revision: str | None, patterns: Sequence[str], *, large: bool = False) -> Path:
        from huggingface_hub import snapshot_download

        with self._asking(), hub_bars(large and progress_is_shown()):
            download = partial(snapshot_download, self.id, revision=revision, allow_patterns=[*patterns])
            return Path(interruptibly(download))

    @cached_property
    def folder(self) -> Path:
        """The snapshot, with its config. It is named for the commit that all other files come from."""
        return self._snapshot(self.revision, _CONFIGS)

    def _tree(self) -> list["RepoFile"]:
        from huggingface_hub import list_repo_tree
        from huggingface_hub.hf_api import RepoFile

        with self._asking():
            found = list_repo_tree(self.id, recursive=True, revision=self.folder.name)
            return [entry for entry in found if isinstance(entry, RepoFile)]

    @cached_property
    def files(self) -> list[str]:
        """All that the model has on the Hub. A snapshot alone does not tell what it lacks."""
        from huggingface_hub import errors, get_cached_repo_tree

        with suppress(errors.CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(self.id, revision=self.folder.name)]
        try:
            return [file.path for file in self._tree()]
        except InputError as error:
            raise InputError(
                f"the Hub cannot be reached, and its cache may hold only some of the files of {self.id}",
                f"Run this once with the Hub in reach. To convert just what is there, give {self.folder}.",
            ) from error

    def digests(self) -> dict[str, str]:
        """The SHA-256 that the Hub states for each large file."""
        return {file.path: file.lfs.sha256 for file in self._tree() if file.lfs}

    def download(self, patterns: Sequence[str], *, large: bool = False) -> Path:
        """The folder of the snapshot, with those of the files that the model has."""
        wanted = (name for name in self.files if any(fnmatchcase(name, pattern) for pattern in patterns))
        if absent := [glob.escape(name) for name in wanted if not (self.folder / name).exists()]:
            self._snapshot(self.folder.name, absent, large=large)
        return self.folder

    def list_tensors(self) -> tuple[dict[str, tuple[str, tuple[int, ...]]], str]:
        """Each tensor's dtype and shape, and the format that its file states, from the headers alone."""
        from huggingface_hub import get_safetensors_metadata

        with self._asking(), hub_bars(False):
            files = [*get_safetensors_metadata(self.id, revision=self.folder.name).files_metadata.values()]
        tensors = {name: (str(x.dtype), tuple(x.shape)) for file in files for name, x in file.tensors.items()}
        return tensors, files[0].metadata.get("format", "")


def fetch(model: Path | HubModel, files: Sequence[str] = ()) -> Path:
    """A folder with the model's config, and those of the files that it has."""
    return model if isinstance(model, Path) else model.download(files) if files else model.folder


def label_of(model: Path | HubModel) -> str:
    return str(model) if isinstance(model, Path) else model.id


def hub_commit(path: Path) -> tuple[str, str] | None:
    """The model's id and the commit, for a file that the Hub's client keeps."""
    folder, snapshots, commit = ("", "", "", *path.parts)[-4:-1]
    kind, *names = folder.split("--")
    return ("/".join(names), commit) if (kind, snapshots) == ("models", "snapshots") else None
