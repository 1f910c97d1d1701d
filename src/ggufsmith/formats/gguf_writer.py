"""Writes a GGUF file whose layout is known in advance, taking rows in any order."""

import hashlib
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.outputs import Record, atomic_outputs
from ggufsmith.formats.metadata import Metadata, encode_string
from ggufsmith.formats.source import Layout

MAGIC = b"GGUF"
ALIGNMENT = 32
SHARD_DIGEST, NO_DIGEST = "split.digest", "-" * 32  # of all shards together, which ties them to each other

WriteRows = Callable[[str, int, Bytes], None]


class TensorRows(NamedTuple):
    """Of a tensor, from row `start` on."""

    name: str
    start: int
    data: Bytes


def aligned(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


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
        offsets, end = {}, 0
        for name, tensor in tensors.items():
            parts.append(tensor_entry(name, tensor, end))
            offsets[name] = end
            end += aligned(tensor.bytes, alignment)
        self.metadata, self.tensors = metadata, tensors
        self.header = b"".join(parts)
        start = aligned(len(self.header), alignment)
        self.offsets = {name: start + offset for name, offset in offsets.items()}
        self.size = start + end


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
    homes = {name: path for path, shard in shards.items() for name in shard.tensors}
    missing = {name: shards[path].tensors[name].rows for name, path in homes.items()}
    sizes = {path: shard.size for path, shard in shards.items()} | {
        path: len(beside[path]) for path in beside
    }
    with atomic_outputs(sizes, force=force, record=record) as files:

        def write(name: str, start: int, rows: Bytes) -> None:
            shard = shards[homes[name]]
            tensor = shard.tensors[name]
            if rows.shape[1] != tensor.row_bytes or not 0 <= start <= tensor.rows - len(rows):
                raise ValueError(f"rows of shape {rows.shape} do not fit {name} at row {start}")
            files[homes[name]].write(shard.offsets[name] + start * tensor.row_bytes, rows)
            missing[name] -= len(rows)

        for path, file in files.items():
            file.write(0, shards[path].header if path in shards else beside[path])
        yield write
        if unfinished := [name for name, rows in missing.items() if rows]:
            raise ValueError(f"{unfinished[0]} was not written exactly once")
        if len(shards) > 1:
            digest = hashlib.sha256(b"".join(files[path].digest() for path in shards)).hexdigest()
            for path, shard in shards.items():
                files[path].write(shard.header.rindex(NO_DIGEST.encode()), digest[: len(NO_DIGEST)].encode())


def gguf_writer(path: Path, layout: GgufLayout, *, force: bool = True) -> AbstractContextManager[WriteRows]:
    return shards_writer({path: layout}, {}, force=force)
