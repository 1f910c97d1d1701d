"""Measures how large the inputs to each weight matrix are, column by column."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ggufsmith.cache.arrays import Array, array_writer, is_whole
from ggufsmith.cache.snapshot import Snapshot, Table
from ggufsmith.calibrate.coarse import coarse_tensors
from ggufsmith.calibrate.hessian import overflow
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import Q8_0
from ggufsmith.formats.imatrix import COMPUTED, Entry, Imatrix
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.ops import Ops, Route
from ggufsmith.runtime.backend import Backend
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import Sweep, even_batches


class _Squares:
    """Each matrix's sums, and how many tokens they are of. Both are on the device."""

    def __init__(self, ops: Ops) -> None:
        self._ops, self._sums, self._counts = ops, dict[str, Tensor](), dict[str, Tensor]()

    def observe(self, name: str, x: Tensor, route: Route | None) -> None:
        if name not in self._sums:
            self._sums[name] = x.new_zeros((len(route.offsets) - 1 if route else 1, x.shape[1]))
        self._ops.add_squares(self._sums[name], x, route)
        if route and route.shares is not None:
            seen = route.offsets.diff()
        else:
            seen = x.new_full((1,), len(x) // len(self._sums[name]), dtype=torch.int64)
        self._counts[name] = self._counts.get(name, 0) + seen

    def save(self) -> Iterator[Array]:
        for kept in (self._sums, self._counts):
            yield from Table({name: x.cpu().numpy() for name, x in kept.items()}).save()

    def restore(self, batches: Iterable[Array]) -> None:
        arrays = [*batches]
        for kept, half in zip(
            (self._sums, self._counts), (arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]), strict=True
        ):
            (table := Table()).restore(half)
            kept.update({name: self._ops.place(torch.from_numpy(x)) for name, x in table.items()})

    def entries(self) -> Iterator[tuple[str, Entry]]:
        for name, total in self._sums.items():
            seen = self._counts[name].cpu().float().numpy()
            entry = Entry(total.cpu().numpy().reshape(len(seen), -1), seen)  # heads make one long row
            if not np.isfinite(entry.sums).all():
                raise overflow(name)
            yield name, entry


def measure_imatrix(model: Model, backend: Backend, chunks: Chunks, dataset: str, *, head: bool) -> Imatrix:
    """Covers every matmul in the layers, routers too, and with `head` the output head. A run that is stopped
    goes on from a snapshot."""
    coarse, squares = coarse_tensors(model.source, backend, Q8_0), _Squares(model.ops)
    run = Sweep(model, even_batches(torch.tensor(chunks)), backend.memory, instead=coarse, checks=True)
    with model.cache_entry("resume", "imatrix", chunks, backend.activations) as folder:
        snapshot = Snapshot(folder, {"states": run, "squares": squares})
        states = run.finish("Calibrating", squares.observe, snapshot)
        snapshot.discard()
    model.check_weights()
    for x in states if head and model.used_head else ():
        squares.observe(Role.OUTPUT.tensor(), model.head_input(x), None)
    return Imatrix(COMPUTED, dict(squares.entries()), (dataset,), len(chunks), len(chunks[0]))


def cached_imatrix(model: Model, backend: Backend, chunks: Chunks, dataset: str) -> Imatrix:
    """It covers the head."""
    with model.cache_entry("imatrix", chunks, backend.activations) as folder:
        if is_whole(path := folder / "imatrix.npz"):
            with np.load(path) as saved:
                entries = {name: Entry(rows[:, 1:], rows[:, 0]) for name, rows in saved.items()}
            return Imatrix(COMPUTED, entries, (dataset,), len(chunks), len(chunks[0]))
        imatrix = measure_imatrix(model, backend, chunks, dataset, head=True)
        with array_writer(path) as add:
            for name, entry in imatrix.entries.items():
                add(name, np.column_stack([entry.counts, entry.sums]))
        return imatrix
