"""A checkpoint's weight files, as lazy tensors under their own names."""

import json
import zipfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.digests import open_digest
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN, InputFile, reading, refuse_stand_in
from ggufsmith.convert.stored import CheckpointTensor
from ggufsmith.convert.tensor_names import unwrapped
from ggufsmith.convert.weight_index import entry_points, shard_names, weight_paths
from ggufsmith.formats.source import Contents, Layout, LazyTensor, RemoteWeights, stored_tensor
from ggufsmith.formats.unfinished import Extent, refuse_zero_tail

_TORCH_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
_TORCH_DTYPES |= {"uint8": "U8", "int8": "I8", "int32": "I32", "int64": "I64"}


@dataclass(frozen=True)
class WeightFiles:
    """The tensors in a checkpoint's weight files.

    `contents` gives the SHA-256 of each file, by its name. `format` is what a safetensors file says of the
    library that saved it.
    """

    tensors: dict[str, CheckpointTensor]
    contents: Contents
    format: str = ""
    remote: RemoteWeights | None = None


def read_weight_file(path: Path) -> WeightFiles:
    refuse_stand_in(path)
    file = InputFile(path)
    tensors, format = _read_safetensors(file) if path.suffix == ".safetensors" else (_read_pickle(file), "")
    return WeightFiles(unwrapped(tensors), lambda: {path.name: open_digest(file)}, format)


def read_weights(folder: Path, entry: str | None = None) -> WeightFiles:
    paths = [folder / name for name in shard_names(folder / entry)] if entry else weight_paths(folder)
    if not paths:
        raise InputError(f"{folder} has no {' or '.join(entry_points(folder))}", DOWNLOAD_AGAIN)
    tensors: dict[str, CheckpointTensor] = {}
    shards = []
    for path in paths:
        if not path.exists():
            raise InputError(f"the shard {path} is missing", DOWNLOAD_AGAIN)
        shard = read_weight_file(path)
        shards.append(shard)
        if repeated := tensors.keys() & shard.tensors.keys():
            raise InputError(f"{path} repeats {min(repeated)} from another shard", "Save the model again.")
        tensors |= shard.tensors

    def contents() -> dict[str, str]:
        return {name: digest for shard in shards for name, digest in shard.contents().items()}

    return WeightFiles(tensors, contents, shards[0].format)


def _read_safetensors(file: InputFile) -> tuple[dict[str, CheckpointTensor], str]:
    from safetensors import SafetensorError, safe_open

    path = file.path
    try:
        with reading(path), safe_open(path, "numpy") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise InputError(f"{path} is cut short or damaged: {error}", DOWNLOAD_AGAIN) from error
    length = int(file.read(0, 8).view("<u8")[0])
    header = json.loads(file.read(8, length).tobytes())
    tensors = {}
    extents = []
    for name in names:
        start, stop = header[name]["data_offsets"]
        shape = tuple(header[name]["shape"])
        tensors[name] = CheckpointTensor(
            header[name]["dtype"], shape, partial(stored_tensor, file, 8 + length + start)
        )
        extents.append(Extent(8 + length + start, stop - start, name, shape))
    if not any("lora_" in name for name in names):  # an adapter's factors start as zeros
        refuse_zero_tail(file, extents)
    return tensors, (header.get("__metadata__") or {}).get("format", "")


def _read_pickle(file: InputFile) -> dict[str, CheckpointTensor]:
    """The tensors of a torch pickle, read with `weights_only`, which runs no code from the file.

    A zip checkpoint is only listed here, and its tensors are read from their offsets in it. A checkpoint from
    before torch 1.6 has to be loaded whole.
    """
    import torch

    @cache
    def load(device: str) -> dict[str, Any]:
        try:
            content = torch.load(
                path, map_location=device, weights_only=True, mmap=is_zip and device == "cpu"
            )
            return {name: value.detach() for name, value in content.items()}
        except Exception as error:  # a damaged pickle can fail in any way
            raise InputError(
                f"{path} is damaged, or holds more than plain tensors ({type(error).__name__})",
                f"ggufsmith runs no code from a checkpoint. {DOWNLOAD_AGAIN}",
            ) from error

    def open_tensor(name: str, layout: Layout) -> LazyTensor:
        listed = tensors[name]
        offset = getattr(listed.untyped_storage(), "_checkpoint_offset", None)
        if offset is not None and listed.is_contiguous():
            return stored_tensor(file, offset + listed.storage_offset() * layout.type.bytes, layout)

        def read(start: int, stop: int) -> Bytes:
            rows = load("cpu")[name].reshape(-1, layout.columns)[start:stop]
            return np.array(rows.contiguous().view(torch.uint8).numpy())

        return LazyTensor(layout.shape, layout.type, read)

    path = file.path
    is_zip = zipfile.is_zipfile(file.path)
    tensors = load("meta" if is_zip else "cpu")
    return {
        name: CheckpointTensor(
            _TORCH_DTYPES.get(str(value.dtype).removeprefix("torch."), str(value.dtype)),
            tuple(value.shape),
            partial(open_tensor, name),
        )
        for name, value in tensors.items()
    }
