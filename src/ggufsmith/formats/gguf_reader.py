"""Reads a GGUF file or a set of shards, and checks it once, here."""

import re
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gguf import GGMLQuantizationType

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN, InputFile, reading, refuse_stand_in
from ggufsmith.formats.blocks import TYPES_BY_ID
from ggufsmith.formats.gguf_writer import ALIGNMENT, MAGIC, aligned
from ggufsmith.formats.metadata import DTYPES, Kind, Metadata, Value
from ggufsmith.formats.source import Layout, Tensor, WeightSource, stored_tensor

SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

# Far above any real model, and low enough that a damaged count is refused at once.
_MOST_ENTRIES = 1 << 17
_MOST_ITEMS = 1 << 23
_MOST_STRING_BYTES = 1 << 26


def is_gguf(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(4) == MAGIC


class _Header:
    def __init__(self, path: Path, stream: BinaryIO, size: int) -> None:
        self.path, self.stream, self.size = path, stream, size

    def damaged(self, what: str) -> InputError:
        return InputError(f"{self.path} is damaged: {what}", DOWNLOAD_AGAIN)

    def cut_short(self) -> InputError:
        return InputError(f"{self.path} is cut short: it ends inside its header", DOWNLOAD_AGAIN)

    def too_many(self, count: int, what: str, most: int) -> InputError:
        return self.damaged(f"it declares {count} {what}, and the limit is {most}")

    def take(self, count: int) -> bytes:
        data = self.stream.read(min(count, self.size))
        if len(data) < count:
            raise self.cut_short()
        return data

    def u32(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def count(self, what: str, most: int) -> int:
        count = int.from_bytes(self.take(8), "little")
        if count > most:
            raise self.too_many(count, what, most)
        return count

    def strings(self, count: int) -> list[str]:
        """Written out in one loop, since a vocabulary has hundreds of thousands."""
        read, length_of, found = self.stream.read, struct.Struct("<Q").unpack, []
        for _ in range(count):
            if len(head := read(8)) < 8:
                raise self.cut_short()
            if (length := length_of(head)[0]) > _MOST_STRING_BYTES:
                raise self.too_many(length, "bytes in a string", _MOST_STRING_BYTES)
            if len(data := read(length)) < length:
                raise self.cut_short()
            found.append(data.decode("utf-8", "surrogateescape"))
        return found

    def string(self) -> str:
        return self.strings(1)[0]

    def value(self, key: str) -> Value:
        kind = self.u32()
        is_array = kind == Kind.ARRAY
        count = 1
        if is_array:
            kind, count = self.u32(), self.count(f"items in {key}", _MOST_ITEMS)
        if kind == Kind.STRING:
            items = self.strings(count)
        elif kind in DTYPES:
            dtype = DTYPES[Kind(kind)]
            items = np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        else:
            raise self.damaged(f"the key {key} has the unknown value type {kind}")
        return Value(Kind(kind), items if is_array else items[0])

    def layout(self, name: str) -> Layout:
        dimensions = self.u32()
        if not 1 <= dimensions <= 4:
            raise self.damaged(f"{name} has {dimensions} dimensions")
        shape = struct.unpack(f"<{dimensions}Q", self.take(8 * dimensions))[::-1]
        type_id = self.u32()
        if type_id not in TYPES_BY_ID:
            standard = {int(known): known.name for known in GGMLQuantizationType}
            kind = standard.get(type_id, f"{type_id}, perhaps from a fork of llama.cpp")
            raise UnsupportedError(
                f"{name} in {self.path} has the unsupported type {kind}", "Start from the original model."
            )
        layout = Layout(shape, TYPES_BY_ID[type_id])
        if not layout.weights or layout.columns % layout.type.size:
            raise self.damaged(f"{name} has the shape {list(shape)}, which {layout.type} cannot hold")
        return layout


def read_gguf_file(path: Path) -> WeightSource:
    """One file, even if it is a shard."""
    refuse_stand_in(path)
    file = InputFile(path)
    with reading(path), path.open("rb") as stream:
        header = _Header(path, stream, file.size)
        if stream.read(4) != MAGIC:
            raise InputError(
                f"{path} is not a GGUF file", "Give a GGUF file, a checkpoint's folder or a Hugging Face id."
            )
        if (version := header.u32()) not in (2, 3):
            raise UnsupportedError(
                f"{path} is GGUF version {version}", "Only little-endian versions 2 and 3 can be read."
            )
        tensor_count, key_count = header.count("tensors", _MOST_ENTRIES), header.count("keys", _MOST_ENTRIES)
        metadata = Metadata()
        for _ in range(key_count):
            if (key := header.string()) in metadata:
                raise header.damaged(f"the key {key} occurs twice")
            metadata[key] = header.value(key)
        alignment = metadata.read("general.alignment", int, ALIGNMENT)
        if alignment < 1 or alignment.bit_count() != 1:
            raise header.damaged(f"its alignment is {alignment}")

        places: dict[str, tuple[int, Layout]] = {}
        end = 0
        for _ in range(tensor_count):
            if (name := header.string()) in places:
                raise header.damaged(f"the tensor {name} occurs twice")
            places[name] = end, header.layout(name)
            if header.take(8) != (end % 2**64).to_bytes(8, "little"):
                raise header.damaged(f"{name} does not start where the tensor before it ends")
            end += aligned(places[name][1].bytes, alignment)
        start = aligned(stream.tell(), alignment)

    for name, (offset, layout) in places.items():
        if start + offset + layout.bytes > file.size:
            raise InputError(
                f"{path} is cut short at {name}: it has {file.size:,} of {start + end:,} bytes",
                DOWNLOAD_AGAIN,
            )
    tensors = {name: stored_tensor(file, start + offset, layout) for name, (offset, layout) in places.items()}
    return WeightSource(str(path), metadata, tensors, (path,))


def read_gguf(path: Path) -> WeightSource:
    """The whole model that this file is, or is any shard of."""
    given = read_gguf_file(path)
    count = given.metadata.read("split.count", int, 0)
    if count <= 1:
        return given
    hint = "Keep all shards of one model in one folder, under their original names."
    if not SHARD_SUFFIX.search(path.name):
        raise InputError(f"{path} is one of {count} shards, but is not named like one", hint)
    stem = SHARD_SUFFIX.sub("", path.name)
    paths = tuple(path.with_name(f"{stem}-{index + 1:05}-of-{count:05}.gguf") for index in range(count))
    total = given.metadata.read("split.tensors.count", int)
    metadata = Metadata()
    tensors: dict[str, Tensor] = {}
    for index, shard_path in enumerate(paths):
        if not shard_path.exists():
            raise InputError(f"the shard {shard_path} is missing", hint)
        shard = given if shard_path == path else read_gguf_file(shard_path)
        stated = [shard.metadata.find(f"split.{key}", int) for key in ("no", "count", "tensors.count")]
        if stated != [index, count, total] or tensors.keys() & shard.tensors.keys():
            raise InputError(f"the shard {shard_path} does not belong with {path}", hint)
        metadata = metadata or shard.metadata
        tensors.update(shard.tensors)
    if len(tensors) != total:
        raise InputError(f"the shards of {path} hold {len(tensors)} tensors, not {total}", hint)
    return WeightSource(str(path), metadata, tensors, paths)
