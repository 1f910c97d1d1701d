"""Hessians in the cache, which a job measures once for all of its files. Each layer group has a file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ggufsmith.base.progress import Advance, log, progress
from ggufsmith.base.sizes import format_size
from ggufsmith.cache.arrays import AddArray, Array, array_writer, is_whole
from ggufsmith.cache.store import has_room, own_files
from ggufsmith.calibrate.calibration import Calibration, InputGroup, OriginalCalibration
from ggufsmith.calibrate.capture import Capture, layer_groups
from ggufsmith.calibrate.hessian import Hessian, HessianDiagonal, diagonals, mirror, overflow
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.roles import is_quantizable
from ggufsmith.kernels.algebra import SPAN, Algebra
from ggufsmith.runtime.model import Model


def hessians_entry(model: Model, chunks: Chunks, *, shared: bool = False) -> AbstractContextManager[Path]:
    return model.cache_entry("hessians", chunks, model.ops.round_activations, shared=shared)


def _file_of(folder: Path, depths: range) -> Path:
    return folder / f"{depths.start}.npz"


def _groups_stored(model: Model, folder: Path) -> int:
    """How many of the model's layer groups, from the first on, have a whole file."""
    return len([*takewhile(is_whole, (_file_of(folder, depths) for depths in layer_groups(model)))])


def are_stored(model: Model, folder: Path) -> bool:
    return _groups_stored(model, folder) == len(layer_groups(model))


def _keys(group: int, matrices: slice, first_column: int) -> list[str]:
    return [f"{group} {matrix} {first_column}" for matrix in range(matrices.start, matrices.stop)]


def _save_hessian(add: AddArray, algebra: Algebra, name: str, keys: list[str], hessian: Hessian) -> None:
    """Saves little more than the upper triangles, in bands of rows."""
    diagonal = hessian.diagonal
    downloads = [algebra.download(x) for x in (diagonal.whole, diagonal.ordinary, diagonal.tokens)]
    whole, ordinary, tokens = (download.array() for download in downloads)
    if not np.isfinite(whole).all():
        raise overflow(name)
    for start in range(0, hessian.products.shape[1], SPAN):
        bands = algebra.download(hessian.products[:, start : start + SPAN, start:]).array()
        for key, band in zip(keys, bands, strict=True):
            add(f"{key} {start}", band)
    for index, key in enumerate(keys):
        add(key, np.append(ordinary[index], [tokens[index], diagonal.tied]).astype(np.float32))


def _save_groups(add: AddArray, model: Model, groups: Iterator[InputGroup], tokens: int) -> None:
    tensors = model.source.tensors
    listed: list[tuple[list[str], int, bool]] = []
    for group in groups:
        if not any(is_quantizable(name, tensors[name].shape) for name in group.names):
            continue
        for matrices in group.slices(model, [tensors[group.names[0]]], tokens):
            for columns in group.column_blocks(model):
                keys = _keys(len(listed), matrices, columns.start)
                _save_hessian(add, model.ops.algebra, group.names[0], keys, group.hessian(matrices, columns))
        for name, blocks in group.score_hessians.items():
            add(name, blocks.cpu().numpy())
        listed.append((group.names, group.matrices, group.of_experts))
    add("groups", np.array(json.dumps(listed)))


def store_hessians(model: Model, chunks: Chunks, size: int) -> None:
    """Measures all Hessians into the cache, unless it has no room for that many bytes."""
    groups = layer_groups(model)
    with hessians_entry(model, chunks) as folder:
        stored = _groups_stored(model, folder)
        if stored == len(groups):
            return
        if not (stored or has_room(folder, size)):
            log.warning(
                f"the Hessians take {format_size(size)}, which GGUFSMITH_CACHE_LIMIT or the cache's disk "
                "does not allow, so each file measures them again"
            )
            return
        calibration = OriginalCalibration(Capture(model, chunks))
        snapshot = model.snapshot(folder, calibration.parts)
        first = snapshot.resume(len(groups)) if snapshot.steps_done <= stored else 0
        with progress("Running the calibration text", sum(map(len, groups[first:]))) as advance:
            for index, depths in enumerate(groups[first:], first):
                path = _file_of(folder, depths)
                with array_writer(path) as add:
                    input_groups = calibration.advance(model, depths, [depths.stop], advance)
                    _save_groups(add, model, input_groups, len(chunks) * len(chunks[0]))
                if not path.exists():  # the cache's disk is full
                    for other in own_files(folder):
                        other.unlink()
                    return
                snapshot.offer(index + 1)
        snapshot.discard()


class _StoredGroup(InputGroup):
    """The input group with that `number` among a file's arrays."""

    def __init__(
        self,
        saved: Mapping[str, Array],
        algebra: Algebra,
        number: int,
        names: list[str],
        matrices: int,
        of_experts: bool,
    ) -> None:
        score_hessians = {name: algebra.from_numpy(saved[name]) for name in names if name in saved}
        super().__init__(names, matrices, of_experts, score_hessians)
        self._saved = saved
        self._algebra = algebra
        self._number = number

    def hessian(self, matrices: slice, columns: slice) -> Hessian:
        keys = _keys(self._number, matrices, columns.start)
        figures = np.stack([self._saved[key] for key in keys])
        ordinary = figures[:, :-2]
        width = ordinary.shape[1]
        products = torch.empty(len(keys), width, width)
        for key, matrix in zip(keys, products, strict=True):
            for start in range(0, width, SPAN):
                matrix[start : start + SPAN, start:] = torch.from_numpy(self._saved[f"{key} {start}"])
        algebra = self._algebra
        on_device = algebra.from_numpy(products.numpy())
        tokens = algebra.from_numpy(figures[:, -2])
        is_tied = bool(figures[0, -1])
        diagonal = HessianDiagonal(
            algebra, diagonals(on_device), algebra.from_numpy(ordinary), tokens, is_tied
        )
        return Hessian(mirror(algebra, on_device), diagonal)

    @property
    def met_tokens(self) -> NDArray[np.bool_]:
        keys = _keys(self._number, slice(0, self.matrices), 0)
        return np.array([self._saved[key][-2] > 0 for key in keys])


class StoredCalibration(Calibration):
    """The Hessians of the original model, read from the cache entry in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def advance(
        self, model: Model, depths: range, ahead: Sequence[int], progress: Advance
    ) -> Iterator[InputGroup]:
        saved = np.load(_file_of(self._folder, depths))  # which closes when the last group is dropped
        for number, listed in enumerate(json.loads(str(saved["groups"]))):
            yield _StoredGroup(saved, model.ops.algebra, number, *listed)
        progress(len(depths))
