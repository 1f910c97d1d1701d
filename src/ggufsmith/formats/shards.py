"""Cuts a file's layout into shards, as llama.cpp loads them."""

import math
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.base.errors import OptionError
from ggufsmith.base.sizes import parse_size
from ggufsmith.formats.gguf_reader import MOST_SHARDS
from ggufsmith.formats.gguf_writer import (
    ALIGNMENT,
    NO_DIGEST,
    SHARD_DIGEST,
    GgufLayout,
    aligned,
    tensor_entry,
)
from ggufsmith.formats.keys import SHARD_KINDS
from ggufsmith.formats.metadata import Metadata, Value
from ggufsmith.formats.source import Layout


def _shard_keys(index: int, count: int, tensors: int) -> Metadata:
    kinds = zip(SHARD_KINDS.items(), (index, count, tensors), strict=True)
    keys = Metadata({key: Value(kind, number) for (key, kind), number in kinds})
    keys.put(SHARD_DIGEST, NO_DIGEST)
    return keys


_BARE_HEADER = len(GgufLayout(_shard_keys(0, 0, 0), {}).header)


def as_one_file(metadata: Metadata) -> Metadata:
    """Metadata without the keys that say how its source was stored."""
    dropped = "split.", "general.alignment"
    return Metadata({key: value for key, value in metadata.items() if not key.startswith(dropped)})


@dataclass(frozen=True)
class Splitting:
    """The most that one shard may hold. Its bytes count its header too.

    With `metadata_shard`, the first holds no tensor, so a change of metadata leaves the large files alone.
    """

    bytes: int | None = None
    tensors: int | None = None
    metadata_shard: bool = False

    @classmethod
    def of(
        cls, size: int | str | None, tensors: int | None = None, *, metadata_shard: bool = False
    ) -> "Splitting":
        splitting = cls(None if size is None else parse_size(size), tensors, metadata_shard)
        if splitting.bytes is not None and splitting.bytes < 1000:
            raise OptionError(f"a shard cannot have only {splitting.bytes} bytes", "Give a unit, as in 48GB.")
        if tensors is not None and tensors < 1:
            raise OptionError(f"a shard cannot have only {tensors} tensors", "Allow at least 1.")
        return splitting

    def __bool__(self) -> bool:
        return bool(self.bytes or self.tensors or self.metadata_shard)

    def overhead(self, tensors: int) -> int:
        """The most that splitting adds to the size of a model with that many tensors, of any types."""
        return (tensors + 1) * (_BARE_HEADER + ALIGNMENT) if self else 0

    def cut(self, whole: GgufLayout, path: Path) -> dict[Path, GgufLayout]:
        """A model that fits in one shard stays a plain file. A tensor is never divided, so one that fits
        in no shard has its own, and the first shard may hold nothing but the metadata."""
        most_bytes = self.bytes or math.inf
        most_tensors = self.tensors or len(whole.tensors)
        if whole.size <= most_bytes and len(whole.tensors) <= most_tensors and not self.metadata_shard:
            return {path: whole}
        groups: list[dict[str, Layout]] = [{}]
        header = len(GgufLayout(Metadata(whole.metadata | _shard_keys(0, 0, 0)), {}).header)
        data = 0
        for name, tensor in whole.tensors.items():
            entry = len(tensor_entry(name, tensor, 0))
            size = aligned(tensor.bytes, ALIGNMENT)
            too_large = aligned(header + entry, ALIGNMENT) + data + size > most_bytes
            is_reserved = self.metadata_shard and len(groups) == 1
            if too_large or is_reserved or len(groups[-1]) == most_tensors:
                groups.append({})
                header = _BARE_HEADER
                data = 0
            groups[-1][name] = tensor
            header = header + entry
            data = data + size
        count = len(groups)
        if count > MOST_SHARDS:
            raise OptionError(f"that makes {count} shards, and the limit is {MOST_SHARDS}", "Allow more.")
        shards = {}
        for index, group in enumerate(groups):
            keys = _shard_keys(index, count, len(whole.tensors))
            name = f"{path.name.removesuffix('.gguf')}-{index + 1:05}-of-{count:05}.gguf"
            shards[path.with_name(name)] = GgufLayout(
                keys if index else Metadata(whole.metadata | keys), group
            )
        return shards
