"""A state file: prefilled prompts, with their KV caches. It is safetensors, with `version` 1."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import reading
from ggufsmith.base.outputs import write_atomically
from ggufsmith.base.progress import log
from ggufsmith.formats.blocks import TYPES, BlockType
from ggufsmith.kernels.codec import decode
from ggufsmith.runtime.model import Model

_FORMAT = "ggufsmith state"
_VERSION = "1"
_MODEL = "model, adapter or device"
_TOLERANCE = 2**-9  # relative to a tensor's norm: half precision, after sums in another order
_AGAIN = "Make it again with --save-state."


@dataclass(frozen=True)
class Saved:
    """One sequence's tokens, and its cache as `KvCache.save` gives it."""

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
    tensors = {}
    for index, saved in enumerate(sequences):
        for name, x in saved.tensors.items():
            tensors[f"{index}.{name}"] = x
        tensors[f"{index}.tokens"] = torch.tensor(saved.tokens, dtype=torch.int64)
    header = {"format": _FORMAT, "version": _VERSION, "sha256": _digest(tensors), **conditions}
    write_atomically(path, save(tensors, header), force=force)


def _sorted_rows(x: Tensor, type: BlockType) -> Floats:
    """A cache's values as floats, each head's in rising order. Bytes are blocks of that type."""
    rows = x.numpy().reshape(-1, x.shape[-1])
    return np.sort(decode(rows, type) if rows.dtype == np.uint8 else rows)


def _is_close(new: Tensor, old: Tensor, type: BlockType) -> bool:
    """Whether two tensors of a cache agree, whatever the order of a head's values."""
    if new.shape != old.shape or new.dtype != old.dtype or not new.numel():
        return new.shape == old.shape
    new_rows = _sorted_rows(new, type)
    old_rows = _sorted_rows(old, type)
    return bool(np.linalg.norm(new_rows - old_rows) <= _TOLERANCE * np.linalg.norm(old_rows))


def _agree(new: Saved, old: Saved, type: BlockType) -> bool:
    if new.tensors.keys() != old.tensors.keys():
        return False
    return all(_is_close(x, old.tensors[name], type) for name, x in new.tensors.items())


def _sequences(tensors: Mapping[str, Tensor]) -> list[Saved]:
    """Groups a file's tensors by the sequence number that their names start with."""
    by_sequence: dict[str, dict[str, Tensor]] = {}
    for key, x in tensors.items():
        index, _, name = key.partition(".")
        by_sequence.setdefault(index, {})[name] = x
    sequences = []
    for cache in by_sequence.values():
        tokens = cache.pop("tokens").tolist()
        sequences.append(Saved(tokens, cache))
    return sequences


def read_state(
    path: Path, conditions: Mapping[str, str], replay: Callable[[list[int]], Mapping[str, Tensor]]
) -> list[Saved]:
    """The sequences of a state file that was saved under these conditions.

    A model's key covers its files and its metadata, which a newer converter may write differently. So where
    only the key differs, `replay` prefills the prompts again, and must give the caches that were saved.
    """
    with reading(path):
        path.open("rb").close()  # whose errors name their cause
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != _FORMAT:
                raise InputError(f"{path} is not a state file", "Give a file that --save-state wrote.")
            if header.get("version") != _VERSION:
                raise UnsupportedError(f"{path} is of version {header.get('version')}", "Upgrade ggufsmith.")
            changed = [name for name, value in conditions.items() if header.get(name) != value]
            if changed not in ([], [_MODEL]):
                raise InputError(f"{path} was saved with another {changed[0]}", _AGAIN)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is cut short, or is not a state file: {error}", _AGAIN) from error
    if _digest(tensors) != header.get("sha256"):
        raise InputError(f"{path} is damaged", _AGAIN)
    saved = _sequences(tensors)
    if not changed:
        return saved

    replayed = []
    for old in saved:
        new = Saved(old.tokens, replay(old.tokens))
        if not _agree(new, old, TYPES[conditions["--cache-type"]]):
            raise InputError(f"{path} was saved with another {_MODEL}", _AGAIN)
        replayed.append(new)
    log.info(f"the model's metadata has changed since {path} was saved, so its prompts were read again")
    return replayed
