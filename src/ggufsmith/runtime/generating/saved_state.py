"""A state file: prompts that were read, with their caches. It is safetensors, with `version` 1."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import reading
from ggufsmith.base.outputs import write_atomically
from ggufsmith.base.progress import log
from ggufsmith.formats.blocks import TYPES, BlockType
from ggufsmith.kernels.codec import decode
from ggufsmith.runtime.model import Model

_FORMAT, _VERSION = "ggufsmith state", "1"
_MODEL = "model, adapter or device"
_ALIKE = 2**-9  # of a norm: half precision, after sums in another order
_AGAIN = "Make it again with --save-state."


@dataclass(frozen=True)
class Saved:
    tokens: list[int]
    tensors: Mapping[str, Tensor]


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, x in sorted(tensors.items()):
        digest.update(f"{name} {x.dtype} {list(x.shape)}".encode() + x.numpy().tobytes())
    return digest.hexdigest()


def conditions(model: Model, activations: str, context: int) -> dict[str, str]:
    """All that a cache's contents depend on, besides its tokens."""
    rope = model.blueprint.rope
    return {
        _MODEL: model.key,
        "--cache-type": model.cache_type.name,
        "--activations": activations,
        "--context": str(rope and rope.table(context)),
    }


def write_state(
    path: Path, conditions: Mapping[str, str], sequences: Sequence[Saved], *, force: bool
) -> None:
    tensors = {
        f"{index}.{name}": x
        for index, saved in enumerate(sequences)
        for name, x in {**saved.tensors, "tokens": torch.tensor(saved.tokens, dtype=torch.int64)}.items()
    }
    header = {"format": _FORMAT, "version": _VERSION, "sha256": _digest(tensors), **conditions}
    write_atomically(path, save(tensors, header), force=force)


def _is_alike(one: Tensor, other: Tensor, type: BlockType) -> bool:
    """Whatever the order of a head's values."""
    if one.shape != other.shape or one.dtype != other.dtype or not one.numel():
        return one.shape == other.shape
    x, y = (t.numpy().reshape(-1, t.shape[-1]) for t in (one, other))
    x, y = (np.sort(decode(rows, type) if rows.dtype == np.uint8 else rows) for rows in (x, y))
    return bool(np.linalg.norm(x - y) <= _ALIKE * np.linalg.norm(y))


def read_state(
    path: Path, conditions: Mapping[str, str], replay: Callable[[list[int]], Mapping[str, Tensor]]
) -> list[Saved]:
    """A model's key covers its files and its metadata, which a newer converter may write differently. So
    where that alone differs, the prompts are read again by `replay`, and must give the caches that were
    saved."""
    with reading(path):
        path.open("rb").close()  # whose errors name their cause
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != _FORMAT:
                raise InputError(f"{path} is not a state file", "Give a file that --save-state wrote.")
            if header.get("version") != _VERSION:
                raise UnsupportedError(f"{path} is of version {header.get('version')}", "Upgrade ggufsmith.")
            other = [name for name, value in conditions.items() if header.get(name) != value]
            if other not in ([], [_MODEL]):
                raise InputError(f"{path} was saved with another {other[0]}", _AGAIN)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is cut short, or is not a state file: {error}", _AGAIN) from error
    if _digest(tensors) != header.get("sha256"):
        raise InputError(f"{path} is damaged", _AGAIN)
    sequences: dict[str, dict[str, Tensor]] = {}
    for name, x in tensors.items():
        sequences.setdefault(name.partition(".")[0], {})[name.partition(".")[2]] = x
    saved = [Saved(found.pop("tokens").tolist(), found) for found in sequences.values()]
    if not other:
        return saved
    again, type = [], TYPES[conditions["--cache-type"]]
    for old in saved:
        again.append(new := Saved(old.tokens, replay(old.tokens)))
        if new.tensors.keys() != old.tensors.keys() or not all(
            _is_alike(x, old.tensors[name], type) for name, x in new.tensors.items()
        ):
            raise InputError(f"{path} was saved with another {_MODEL}", _AGAIN)
    log.info(f"the model's metadata has changed since {path} was saved, so its prompts were read again")
    return again
