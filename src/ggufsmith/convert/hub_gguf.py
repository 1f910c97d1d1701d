"""GGUF files on the Hub, named as llama.cpp's `-hf` names them: `org/repo:Q4_K_M`.

llama.cpp takes the first file of the repository whose name has the tag anywhere before a dot or a dash, in
any case. So `5bpw` also matches `Model-4.5bpw.gguf`, and `F16` matches `Model-BF16.gguf`.
"""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ggufsmith.base.errors import InputError, listing
from ggufsmith.base.inputs import StrPath, as_path
from ggufsmith.base.progress import log
from ggufsmith.convert.hub import HubModel, parse_hub_model
from ggufsmith.formats.gguf_reader import unsharded_name

_TAGGED = re.compile(r"((hf|huggingface)\.co/)?(?P<id>\w[\w.-]*/\w[\w.-]*):(?P<tag>\w[\w.+-]*)", re.ASCII)
_IS_NO_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)


def matches(tag: str, filenames: Iterable[str]) -> list[str]:
    """The files that llama.cpp finds for a tag, in the order in which the Hub lists them."""
    pattern = re.compile(f"{re.escape(tag)}[.-]", re.IGNORECASE)
    return sorted(filter(pattern.search, filenames))


@dataclass(frozen=True)
class HubGguf:
    """The model in a `repository` that has a `tag`, or the one at a `path` there."""

    repository: HubModel
    tag: str = ""
    path: str = ""

    @property
    def name(self) -> str:
        """The model's name, which repositories of GGUF files end with that word."""
        return re.sub(r"[-_.]gguf$", "", self.repository.id.rpartition("/")[2], flags=re.IGNORECASE)

    def _chosen(self, models: list[str]) -> str:
        """The model that is meant. A name in which the tag is a whole word comes before any other."""
        repo = self.repository.id
        tag = self.tag.removesuffix(".gguf")
        found = (
            [name for name in models if name == unsharded_name(self.path)]
            if self.path
            else matches(tag, models)
        )
        # A file of MTP layers has the same tags as its model's files.
        found = [name for name in found if not PurePosixPath(name).name.startswith("mtp-")] or found
        as_a_word = re.compile(rf"(^|[/.-]){re.escape(tag)}\.gguf$", re.IGNORECASE)
        found = [name for name in found if as_a_word.search(name)] or found
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{repo}:{self.tag} could be {listing(found, 8)}", "Give more of the file's name as the tag."
            )
        names = [PurePosixPath(name).name for name in models]
        hint = f"It has {listing(names, 30)}." if names else "For a checkpoint, give the id without a tag."
        raise InputError(f"{repo} has no GGUF file for {self.path or self.tag}", hint)

    def download(self) -> Path:
        """The model's first shard in the Hub's cache, with its other shards and any projector for it."""
        files = [name for name in self.repository.files if name.lower().endswith(".gguf")]
        models = [unsharded_name(name) for name in files if not _IS_NO_MODEL.search(PurePosixPath(name).name)]
        chosen = self._chosen(sorted(set(models)))
        shards = sorted(name for name in files if unsharded_name(name) == chosen)
        if not (self.repository.folder / shards[0]).exists():
            log.info(f"downloading {chosen} from {self.repository.id}")
        patterns = [*map(glob.escape, shards), f"mmproj-{glob.escape(self.name)}-F16.gguf"]
        return self.repository.download(patterns, large=True) / shards[0]


def gguf_on_the_hub(text: StrPath, revision: str | None = None) -> HubGguf | None:
    """The file that `org/repo:TAG` or a pasted address names, or None. The Hub is not asked."""
    if not isinstance(text, str) or os.path.exists(as_path(text)):  # noqa: PTH110 (Path's own can raise)
        return None
    if tagged := _TAGGED.fullmatch(text):
        return HubGguf(HubModel(tagged["id"], revision), tag=tagged["tag"])
    addressed = parse_hub_model(text, revision)
    if addressed and addressed.subfolder.lower().endswith(".gguf"):
        return HubGguf(HubModel(addressed.id, addressed.revision), path=addressed.subfolder)
    return None
