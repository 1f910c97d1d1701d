"""Reads a GGUF file or a set of shards, and checks it once, here."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.base.digests import open_digest
from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN, InputFile, reading, refuse_stand_in
from ggufsmith.formats.gguf_header import Header
from ggufsmith.formats.gguf_writer import ALIGNMENT, MAGIC, SHARD_DIGEST, aligned
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import Layout, LazyTensor, WeightSource, stored_tensor
from ggufsmith.formats.unfinished import Extent, refuse_zero_tail

SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
SHARDS_TOGETHER = "Keep all shards of one model in one folder, under their original names."

MOST_ENTRIES = 1 << 17  # of keys, and of tensors
MOST_ALIGNMENT = 1 << 24
MOST_SHARDS = (1 << 16) - 1


def unsharded_name(name: str) -> str:
    """The name that a shard's model would have as one file."""
    return SHARD_SUFFIX.sub(".gguf", name)


@dataclass(frozen=True, kw_only=True)
class SplitSource(WeightSource):
    """A model that is stored in several shards. `shards` has the file of each tensor."""

    shards: Mapping[str, Path]


def is_gguf(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(4) == MAGIC


def _read_metadata(header: Header, count: int) -> Metadata:
    metadata = Metadata()
    for _ in range(count):
        key = header.name()
        if key in metadata:
            raise header.damaged(
                f"the key {key} occurs twice" if key else "it has only zeros where keys belong"
            )
        metadata[key] = header.value(key)
    return metadata


def _read_tensor_infos(
    header: Header, count: int, alignment: int
) -> tuple[dict[str, tuple[int, Layout]], int]:
    """Each tensor's offset in the data and its layout, and the size of the data."""
    infos: dict[str, tuple[int, Layout]] = {}
    end = 0
    for _ in range(count):
        name = header.name()
        if not name:
            raise header.damaged("it has only zeros where a tensor's name belongs")
        if name in infos:
            raise header.damaged(f"the tensor {name} occurs twice")
        infos[name] = end, header.layout(name)
        if header.number(8) != end:
            raise header.damaged(f"{name} does not start where the tensor before it ends")
        end += aligned(infos[name][1].bytes, alignment)
    return infos, end


def read_gguf_file(path: Path) -> WeightSource:
    """Reads one GGUF file, even if it is a shard."""
    refuse_stand_in(path)
    if not is_gguf(path):
        raise InputError(
            f"{path} is not a GGUF file", "Give a GGUF file, a checkpoint's folder or a Hugging Face id."
        )
    file = InputFile(path)
    header = Header(file)
    header.take(len(MAGIC))
    version = header.number(4)
    if version not in (2, 3):
        raise UnsupportedError(
            f"{path} is GGUF version {version}", "Only little-endian versions 2 and 3 can be read."
        )
    tensor_count, key_count = (
        header.limit(header.number(8), what, MOST_ENTRIES) for what in ("tensors", "keys")
    )
    metadata = _read_metadata(header, key_count)
    alignment = metadata.read("general.alignment", int, ALIGNMENT)
    if header.limit(alignment, "bytes of alignment", MOST_ALIGNMENT) < 1 or alignment.bit_count() != 1:
        raise header.damaged(f"its alignment is {alignment}")
    infos, size = _read_tensor_infos(header, tensor_count, alignment)
    start = aligned(header.position, alignment)

    extents = [Extent(start + at, layout.bytes, name, layout.shape) for name, (at, layout) in infos.items()]
    for extent in extents:
        if extent.offset + extent.size > file.size:
            raise InputError(
                f"{path} is cut short at {extent.name}: it has {file.size:,} of {start + size:,} bytes",
                DOWNLOAD_AGAIN,
            )
    if metadata.find("general.type", str) not in ("adapter", "imatrix"):
        refuse_zero_tail(file, extents)
    tensors = {name: stored_tensor(file, start + offset, layout) for name, (offset, layout) in infos.items()}
    return WeightSource(str(path), metadata, tensors, (path,), lambda: {"file": open_digest(file)})


def _shard_paths(path: Path, count: int) -> tuple[Path, ...]:
    if count > MOST_SHARDS:
        raise InputError(
            f"{path} declares {count:,} shards, and the limit is {MOST_SHARDS:,}", DOWNLOAD_AGAIN
        )
    named = SHARD_SUFFIX.search(path.name)
    if not named or not 0 < int(named[1]) <= int(named[2]) == count:
        raise InputError(f"{path} is one of {count} shards, but is not named like one", SHARDS_TOGETHER)
    stem = path.name[: named.start()]
    return tuple(path.with_name(f"{stem}-{index + 1:05}-of-{count:05}.gguf") for index in range(count))


def _disagreement(shards: list[WeightSource], earlier: dict[str, Path]) -> str | None:
    """Why the last of these does not belong with those before it."""
    shard = shards[-1]
    index = len(shards) - 1
    first = shards[0].metadata
    number = shard.metadata.find("split.no", int)
    if number != index:
        return f"its split.no is {number}, not {index}"
    # llama.cpp's tools hand a digest on to the first shard that they write, and to no other.
    digests = {each.metadata.find(SHARD_DIGEST, str) for each in shards[1:2] + shards[1:][-1:]}
    if any(digests) and digests != {first.find(SHARD_DIGEST, str)}:
        return "they were written by different runs"
    stated = "split.count", "split.tensors.count", *(key for key in shard.metadata if key in first)
    for key in stated if index else ():
        if key != "split.no" and shard.metadata.get(key) != first.get(key):
            return f"its {key} is not that of the first shard"
    if repeated := earlier.keys() & shard.tensors.keys():
        return f"{earlier[min(repeated)].name} also holds {min(repeated)}"
    return None


def read_gguf(path: Path) -> WeightSource:
    """The whole model that this file is, or is any shard of."""
    given = read_gguf_file(path)
    count = given.metadata.read("split.count", int, 0)
    if count <= 1:
        return given
    paths = _shard_paths(path, count)
    tensors: dict[str, LazyTensor] = {}
    holders: dict[str, Path] = {}
    shards: list[WeightSource] = []
    for shard_path in paths:
        if not shard_path.exists():
            raise InputError(f"the shard {shard_path} is missing", SHARDS_TOGETHER)
        shard = given if shard_path == path else read_gguf_file(shard_path)
        shards.append(shard)
        if cause := _disagreement(shards, holders):
            raise InputError(
                f"the shard {shard_path} does not belong with the others: {cause}", SHARDS_TOGETHER
            )
        tensors.update(shard.tensors)
        holders.update(dict.fromkeys(shard.tensors, shard_path))
    metadata = shards[0].metadata
    total = metadata.read("split.tensors.count", int)
    if len(tensors) != total:
        raise InputError(f"the shards of {path} hold {len(tensors)} tensors, not {total}", SHARDS_TOGETHER)

    def contents() -> dict[str, str]:
        return {f"shard {index}": shard.contents()["file"] for index, shard in enumerate(shards)}

    return SplitSource(str(path), metadata, tensors, paths, contents, shards=holders)
