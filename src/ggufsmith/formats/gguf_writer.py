"""Writes a GGUF file whose layout is known in advance, taking rows in any order."""

import hashlib
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.outputs import OutputFile, Record, atomic_outputs
from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.metadata import Metadata, encode_string
from ggufsmith.formats.source import Layout

MAGIC = b"GGUF"
ALIGNMENT = 32
SHARD_DIGEST = "split.digest"  # of all shards together, which ties them to each other
NO_DIGEST = "-" * 32

WriteRows = Callable[[str, int, Bytes], None]


class TensorRows(NamedTuple):
    """Some rows of a tensor, from row `start` on."""

    name: str
    start: int
    data: Bytes


def aligned(size: int, alignment: int) -> int:
    return cdiv(size, alignment) * alignment


def tensor_entry(name: str, tensor: Layout, offset: int) -> bytes:
    rank = len(tensor.shape)
    return encode_string(name) + struct.pack(
        f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.type.id, offset
    )


class GgufLayout:
    """The header of a file, where each tensor goes, and the file's exact size."""

    def __init__(self, metadata: Metadata, tensors: Mapping[str, Layout]) -> None:
        alignment = metadata.read("general.alignment", int, ALIGNMENT)
        parts = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
        parts += [encode_string(key) + value.encoded for key, value in metadata.items()]
        offsets = {}
        end = 0
        for name, tensor in tensors.items():
            parts.append(tensor_entry(name, tensor, end))
            offsets[name] = end
            end += aligned(tensor.bytes, alignment)
        self.metadata = metadata
        self.tensors = tensors
        self.header = b"".join(parts)
        start = aligned(len(self.header), alignment)
        self.offsets = {name: start + offset for name, offset in offsets.items()}
        self.size = start + end


class ShardWriter:
    """Fills the files of a model's shards with rows, which may come in any order."""

    def __init__(self, shards: Mapping[Path, GgufLayout], files: Mapping[Path, OutputFile]) -> None:
        self._shards = shards
        self._files = files
        self.homes = {name: path for path, shard in shards.items() for name in shard.tensors}
        self.missing_rows = {name: shards[path].tensors[name].rows for name, path in self.homes.items()}

    def write_headers(self) -> None:
        for path, shard in self._shards.items():
            self._files[path].write(0, shard.header)

    def write(self, name: str, start: int, rows: Bytes) -> None:
        """Writes a tensor's rows [rows, row_bytes], from row `start` on."""
        shard = self._shards[self.homes[name]]
        tensor = shard.tensors[name]
        if rows.shape[1] != tensor.row_bytes or not 0 <= start <= tensor.rows - len(rows):
            raise ValueError(f"rows of shape {rows.shape} do not fit {name} at row {start}")
        self._files[self.homes[name]].write(shard.offsets[name] + start * tensor.row_bytes, rows)
        self.missing_rows[name] -= len(rows)

    def read(self, name: str, start: int, stop: int) -> Bytes:
        """Reads back rows that were written."""
        shard = self._shards[self.homes[name]]
        row_bytes = shard.tensors[name].row_bytes
        offset = shard.offsets[name] + start * row_bytes
        return self._files[self.homes[name]].read(offset, (stop - start) * row_bytes).reshape(-1, row_bytes)

    def finish(self) -> None:
        """Checks that every row was written, and ties several shards to each other by their digest."""
        for name, missing in self.missing_rows.items():
            if missing:
                raise ValueError(f"{name} was not written exactly once")
        if len(self._shards) > 1:
            digest = hashlib.sha256(b"".join(self._files[path].digest() for path in self._shards)).hexdigest()
            for path, shard in self._shards.items():
                self._files[path].write(
                    shard.header.rindex(NO_DIGEST.encode()), digest[: len(NO_DIGEST)].encode()
                )


def file_sizes(shards: Mapping[Path, GgufLayout], beside: Mapping[Path, bytes]) -> dict[Path, int]:
    """The sizes of the shards, and then of the small files `beside` them."""
    sizes = {path: shard.size for path, shard in shards.items()}
    sizes.update({path: len(content) for path, content in beside.items()})
    return sizes


@contextmanager
def shards_writer(
    shards: Mapping[Path, GgufLayout],
    beside: Mapping[Path, bytes],
    *,
    force: bool,
    record: Record | None = None,
) -> Iterator[WriteRows]:
    """Yields write(tensor, first_row, rows). The shards, and the small files `beside` them, appear only
    once every row is written."""
    with atomic_outputs(file_sizes(shards, beside), force=force, record=record) as files:
        writer = ShardWriter(shards, files)
        writer.write_headers()
        for path, content in beside.items():
            files[path].write(0, content)
        yield writer.write
        writer.finish()


def gguf_writer(path: Path, layout: GgufLayout, *, force: bool = True) -> AbstractContextManager[WriteRows]:
    return shards_writer({path: layout}, {}, force=force)
