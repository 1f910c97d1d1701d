"""Datasets on the Hub: which of a repository's files hold the split that a run wants."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from ggufsmith.base.errors import InputError, listing
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.convert.hub import not_fetched
from ggufsmith.convert.remote_file import RemoteFile
from ggufsmith.data.files import container_suffix, is_bookkeeping_name, is_data_name

_ADDRESS = re.compile(r"(hf://|(https?://)?(huggingface|hf)\.co/)datasets/", re.IGNORECASE)
_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?P<inside>(/\w[\w.=+-]*)*)", re.ASCII)
_SPLITS = {"train": "train(ing)?", "validation": "validation|valid|val|dev", "test": "test(ing)?|eval"}
_PREFERRED = {"calibration": ("train", "validation", "test"), "validation": ("validation", "test", "train")}


def _has_split(text: str, split: str) -> bool:
    return bool(re.search(rf"(^|[^a-z])({_SPLITS[split]})($|[^a-z])", text, re.IGNORECASE))


def _subset_of(name: str) -> str:
    """The folder of a file's subset. A split's own folder belongs to the subset above it."""
    parts = PurePosixPath(name).parent.parts
    return "/".join(part for part in parts if not any(_has_split(part, split) for split in _SPLITS))


@dataclass(frozen=True)
class HubDataset:
    """The dataset in the repository `id`, or the file or folder that is `inside` it."""

    id: str
    revision: str | None
    inside: str

    @property
    def label(self) -> str:
        return str(PurePosixPath(self.id, self.inside))

    @property
    def address(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://datasets/{self.id}{revision}/{self.inside}".removesuffix("/")

    def _all_files(self) -> list[RemoteFile]:
        from huggingface_hub import dataset_info, errors, list_repo_tree
        from huggingface_hub.hf_api import RepoFile

        try:
            commit = str(dataset_info(self.id, revision=self.revision, expand=["sha"]).sha)
            folder = None if is_data_name(self.inside) else self.inside or None
            tree = list(list_repo_tree(self.id, folder, recursive=True, revision=commit, repo_type="dataset"))
        except (errors.RepositoryNotFoundError, errors.EntryNotFoundError) as error:
            raise InputError(
                f"{self.label} is not a file, a folder or a dataset on the Hub",
                "Check the spelling. For a private or gated dataset, run `hf auth login`.",
            ) from error
        except Exception as error:  # the HTTP client differs between versions, and so do its errors
            raise not_fetched(self.label, error) from error
        files = (entry for entry in tree if isinstance(entry, RepoFile) and entry.size)
        return [RemoteFile(self.id, commit, file.path, file.size, "dataset") for file in files]

    def files(self, purpose: str) -> list[RemoteFile]:
        """The files of one subset and one split, in one format, for "calibration" or "validation"."""
        files = sorted(
            (
                file
                for file in self._all_files()
                if PurePosixPath(file.name).is_relative_to(self.inside)
                and is_data_name(file.name)
                and not is_bookkeeping_name(PurePosixPath(file.name).name)
            ),
            key=lambda file: file.name,
        )
        if not files:
            raise InputError(
                f"{self.label} has no text, JSON, CSV, Parquet or Arrow files", "Give another dataset."
            )
        subsets = sorted({_subset_of(file.name) for file in files})
        if subsets[1:]:
            raise InputError(
                f"{self.label} has several subsets: {listing([each or 'its top' for each in subsets], 12)}",
                f"Name a folder or a file, as in hf://datasets/{self.id}/{subsets[-1]}.",
            )
        by_split = ([x for x in files if _has_split(x.name, split)] for split in _PREFERRED[purpose])
        files = next(filter(None, by_split), files)
        suffix = container_suffix(Path(max(files, key=lambda file: file.size).name))
        return [file for file in files if container_suffix(Path(file.name)) == suffix]


def dataset_on_the_hub(text: StrPath, folder: Path = Path()) -> HubDataset | None:
    """The dataset that an address or `org/name` names. The Hub is not asked.

    Without an address, a name is a path if it ends as a data file's does, or starts with what is in `folder`.
    """
    if not isinstance(text, str):
        return None
    if _ADDRESS.match(text):
        from huggingface_hub import constants, errors, parse_hf_uri

        try:
            uri = parse_hf_uri(text, constants.ENDPOINT)
        except errors.HfUriError as error:
            hint = "Write it as hf://datasets/org/name, with any folder or file after that."
            raise InputError(f"{text} is not the address of a dataset on the Hub", hint) from error
        return HubDataset(uri.id, uri.revision, uri.path_in_repo.strip("/"))
    match = _ID.fullmatch(text)
    if not match or is_data_name(text) or os.path.exists(as_path(Path(text).parts[0], folder)):  # noqa: PTH110
        return None
    return HubDataset(match["id"], None, match["inside"].lstrip("/"))
