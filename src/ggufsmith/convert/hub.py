"""Models on the Hugging Face Hub. Only the files that conversion reads are downloaded."""

import errno
import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from ggufsmith.base.errors import InputError, OptionError, listing
from ggufsmith.base.progress import progress_is_shown
from ggufsmith.base.system import host
from ggufsmith.base.waiting import interruptibly
from ggufsmith.convert.weight_index import entry_points, shard_names

if TYPE_CHECKING:
    from huggingface_hub.hf_api import RepoFile

_CONFIGS = "config.json", "adapter_config.json"
_ID = re.compile(r"(?P<id>(\w[\w.-]*/)?\w[\w.-]*)(?P<subfolder>(/\w[\w.=+ -]*)*)/?", re.ASCII)
_ADDRESS = re.compile(r"(https?|hf)://|(huggingface|hf)\.co/", re.IGNORECASE)
_COMMIT = re.compile(r"[0-9a-f]{40}")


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


def explain_failure(error: BaseException) -> tuple[str, str]:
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


def not_fetched(label: str, error: BaseException) -> InputError:
    cause, hint = explain_failure(error)
    return InputError(f"{label} is not a file or a folder, and cannot be fetched from the Hub: {cause}", hint)


@dataclass(frozen=True)
class HubModel:
    """A checkpoint or an adapter in the repository `id`, at its top or in a `subfolder`. The names of its
    files are relative to that folder."""

    id: str
    revision: str | None
    subfolder: str = ""

    @property
    def label(self) -> str:
        return str(PurePosixPath(self.id, self.subfolder))

    @property
    def commit(self) -> str:
        """The commit that all of the model's files come from."""
        return self._snapshot_root.name

    def pinned(self) -> "HubModel":
        """The same model, with its commit for a revision."""
        return replace(self, revision=self.commit)

    @property
    def repository(self) -> "HubModel":
        """The top of the model's repository, where its card and licence are."""
        return HubModel(self.id, self.commit) if self.subfolder else self

    def _in_repository(self, name: str) -> str:
        return str(PurePosixPath(self.subfolder, name))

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
                f"{self.label} is not a file, a folder or a model on the Hub",
                "Check the spelling. For a private model, run `hf auth login`.",
            ) from error
        except Exception as error:  # the HTTP client differs between versions, and so do its errors
            raise not_fetched(self.label, error) from error

    def _snapshot(self, revision: str | None, names: Sequence[str], *, large: bool = False) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(self._in_repository(name)) for name in names]
        with self._asking(), hub_bars(large and progress_is_shown()):
            download = partial(snapshot_download, self.id, revision=revision, allow_patterns=patterns)
            return host.reachable(Path(interruptibly(download)))

    @cached_property
    def _snapshot_root(self) -> Path:
        return self._snapshot(self.revision, _CONFIGS)

    @cached_property
    def folder(self) -> Path:
        """The model's folder in the Hub's cache, with its config."""
        folder = self._snapshot_root / self.subfolder
        if self.subfolder and not self.files:
            holders = self.repository.model_folders()
            raise InputError(
                f"{self.id} has no folder {self.subfolder}",
                f"Give one that holds a model: {listing(holders, 8)}." if holders else "Check the spelling.",
            )
        return folder

    def _tree(self) -> list["RepoFile"]:
        from huggingface_hub import list_repo_tree
        from huggingface_hub.hf_api import RepoFile

        with self._asking():
            found = list_repo_tree(self.id, recursive=True, revision=self.commit)
            return [entry for entry in found if isinstance(entry, RepoFile)]

    def _own(self, tree: Sequence["RepoFile"]) -> dict[str, "RepoFile"]:
        """The files of the repository that are in the model's folder, by their names there."""
        prefix = f"{self.subfolder}/" if self.subfolder else ""
        return {file.path.removeprefix(prefix): file for file in tree if file.path.startswith(prefix)}

    @cached_property
    def files(self) -> dict[str, "RepoFile"]:
        """All files that the model has on the Hub. A snapshot alone does not tell what it lacks."""
        from huggingface_hub import errors, get_cached_repo_tree

        with suppress(errors.CachedRepoTreeNotFoundError):
            return self._own(get_cached_repo_tree(self.id, revision=self.commit))
        try:
            return self._own(self._tree())
        except InputError as error:
            raise InputError(
                f"the Hub cannot be reached, and its cache may hold only some of the files of {self.label}",
                "Run this once with the Hub in reach. "
                f"To convert just what is there, give {self._snapshot_root / self.subfolder}.",
            ) from error

    def model_folders(self) -> list[str]:
        """The labels of all checkpoints and adapters in and under this folder."""
        configs = [path for path in map(PurePosixPath, self.files) if path.name in _CONFIGS]
        return sorted({str(self.label / config.parent) for config in configs})

    @cached_property
    def digests(self) -> dict[str, str]:
        """The SHA-256 that the Hub states for each large file."""
        return {name: file.lfs.sha256 for name, file in self._own(self._tree()).items() if file.lfs}

    def download(self, patterns: Sequence[str], *, large: bool = False) -> Path:
        """The model's folder, with those of its files that match a pattern."""
        wanted = [name for name in self.files if any(fnmatchcase(name, pattern) for pattern in patterns)]
        absent = [name for name in wanted if not (self.folder / name).exists()]
        if absent:
            self._snapshot(self.commit, absent, large=large)
        return self.folder

    @cached_property
    def weight_entry(self) -> str:
        """The name of the weight file, or of the index of shards, that transformers would load."""
        candidates = entry_points(self.folder)
        for name in candidates:
            if name in self.files:
                return name
        raise InputError(f"{self.label} has no {' or '.join(candidates)}", "Give another model.")

    @cached_property
    def weight_names(self) -> list[str]:
        """The names of the files that hold the weights."""
        if self.weight_entry.endswith(".json"):
            self.download([glob.escape(self.weight_entry)])
        names = shard_names(self.folder / self.weight_entry)
        missing = [name for name in names if name not in self.files]
        if missing:
            raise InputError(
                f"{self.label} lacks {listing(missing)}, which its index lists",
                "Its upload is incomplete. Try later, or give another --revision.",
            )
        return names

    @property
    def absent_weights(self) -> list[str]:
        """The names of the weight files that are not in the commit's snapshot."""
        return [name for name in self.weight_names if not (self.folder / name).exists()]

    def bytes_to_download(self) -> int:
        """The bytes of the weights that the Hub's cache lacks. It keeps one copy for all commits."""
        blobs = self._snapshot_root.parents[1] / "blobs"
        files = (self.files[name] for name in self.absent_weights)
        return sum(file.size for file in files if not (file.lfs and (blobs / file.lfs.sha256).exists()))


def _from_address(address: str, revision: str | None) -> HubModel:
    from huggingface_hub import constants, errors, parse_hf_uri

    hint = "Give the address of a model's page or of one of its folders, or its id."
    try:
        uri = parse_hf_uri(address, constants.ENDPOINT)
    except errors.HfUriError as error:
        raise InputError(f"{address} is not the address of a model on the Hub", hint) from error
    if uri.type != "model":
        raise InputError(f"{address} is a {uri.type} on the Hub, and not a model", hint)
    # A commit pins a branch, as a job does for its steps.
    if revision and uri.revision not in (None, revision) and not _COMMIT.fullmatch(revision):
        raise OptionError(
            f"{address} names the revision {uri.revision}, but --revision is {revision}",
            f"Drop --revision, or give {PurePosixPath(uri.id, uri.path_in_repo)} as the model.",
        )
    return HubModel(uri.id, revision or uri.revision, uri.path_in_repo.strip("/"))


def parse_hub_model(text: str, revision: str | None = None) -> HubModel | None:
    """The model that `org/model`, `org/model/subfolder` or a pasted address names, or None for any other
    text. The Hub is not asked."""
    if _ADDRESS.match(text):
        return _from_address(text, revision)
    match = _ID.fullmatch(text)
    if match is None or text.lower().endswith(".gguf"):
        return None
    return HubModel(match["id"], revision, match["subfolder"].lstrip("/"))


def fetch(model: Path | HubModel, files: Sequence[str] = ()) -> Path:
    """A folder with the model's config, and those of the files that it has."""
    if isinstance(model, Path):
        return model
    return model.download(files) if files else model.folder


def label_of(model: Path | HubModel) -> str:
    return str(model) if isinstance(model, Path) else model.label


def hub_commit(path: Path) -> tuple[str, str] | None:
    """The model's id and the commit, for a file that the Hub's client keeps."""
    for snapshot in path.parents:
        kind, *names = snapshot.parent.parent.name.split("--")
        if snapshot.parent.name == "snapshots" and kind == "models":
            return "/".join(names), snapshot.name
    return None
