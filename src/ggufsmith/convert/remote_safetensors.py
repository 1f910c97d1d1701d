"""The headers of safetensors files on the Hub, which say where each tensor lies."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import msgspec

from ggufsmith.base.errors import InputError
from ggufsmith.convert.hub import HubModel
from ggufsmith.convert.remote_file import RemoteFile
from ggufsmith.formats.unfinished import Extent

_PARALLEL_REQUESTS = 8
_MOST_HEADER_BYTES = 100_000_000  # as in the safetensors library
_METADATA = "__metadata__"


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class RemoteShard:
    """A file's tensors in the order of their offsets, and what it says of the library that saved it."""

    file: RemoteFile
    extents: list[Extent]
    dtypes: dict[str, str]
    format: str


def _damaged(file: RemoteFile, cause: object) -> InputError:
    return InputError(f"{file.path} is cut short or damaged on the Hub: {cause}", "Give another --revision.")


def _bits(dtype: str) -> int:
    """The bits of one value, which are the first number in a dtype's name. BOOL has none, and takes 8."""
    number = re.search(r"\d+", dtype)
    return int(number[0]) if number else 8


@lru_cache(maxsize=1024)  # a job opens its model again for each step
def _read_header(file: RemoteFile) -> RemoteShard:
    length = int.from_bytes(file.read(0, min(8, file.size)).tobytes(), "little")
    data_start = 8 + length
    if length > _MOST_HEADER_BYTES or data_start > file.size:
        raise _damaged(file, f"its header claims {length:,} bytes")
    try:
        header = msgspec.json.decode(file.read(8, length).tobytes(), type=dict[str, object])
        metadata = msgspec.convert(header.pop(_METADATA, None) or {}, dict[str, str])
        entries = msgspec.convert(header, dict[str, _Entry])
    except msgspec.MsgspecError as error:
        raise _damaged(file, error) from error

    extents = []
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        size = math.prod(entry.shape) * _bits(entry.dtype) // 8
        if entry.data_offsets != (end, end + size) or min(entry.shape, default=0) < 0:
            raise _damaged(file, f"{name} does not lie where its shape implies")
        extents.append(Extent(data_start + end, size, name, entry.shape))
        end += size
    if data_start + end != file.size:
        raise _damaged(file, f"it has {file.size:,} of {data_start + end:,} bytes")
    dtypes = {name: entry.dtype for name, entry in entries.items()}
    return RemoteShard(file, extents, dtypes, metadata.get("format", ""))


def remote_shards(model: HubModel) -> list[RemoteShard]:
    """The headers of all of a model's weight files."""
    listed = [model.files[name] for name in model.weight_names]
    files = [RemoteFile(model.id, model.commit, file.path, file.size) for file in listed]
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        shards = list(pool.map(_read_header, files))
    seen: set[str] = set()
    for shard in shards:
        if repeated := seen & shard.dtypes.keys():
            raise _damaged(shard.file, f"it repeats {min(repeated)} from another shard")
        seen |= shard.dtypes.keys()
    return shards
