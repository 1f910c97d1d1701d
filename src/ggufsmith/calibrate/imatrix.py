"""Measures how large the inputs to each weight matrix are, column by column."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.records import key_of
from ggufsmith.cache.arrays import Array, array_writer, is_whole
from ggufsmith.cache.snapshot import Resumable, Table
from ggufsmith.calibrate.coarse import coarse_tensors
from ggufsmith.calibrate.hessian import overflow
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import Q8_0
from ggufsmith.formats.imatrix import COMPUTED, Entry, Imatrix
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.operands import Route
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.follower import Follower
from ggufsmith.runtime.layers.loader import Hooks
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import Sweep, even_batches

_FILE = "imatrix.npz"


class _DeviceTable(dict[str, Tensor]):
    """Tensors on the device by name, which a snapshot can hold."""

    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self._ops = ops

    def save(self) -> Iterator[Array]:
        return Table({name: x.cpu().numpy() for name, x in self.items()}).save()

    def restore(self, batches: Iterable[Array]) -> None:
        table = Table()
        table.restore(batches)
        self.update({name: self._ops.to_device(torch.from_numpy(x)) for name, x in table.items()})


class Squares:
    """Each tensor's `sums` of squared inputs [matrices, columns], and the `counts` of the tokens in them."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self.sums = _DeviceTable(ops)
        self.counts = _DeviceTable(ops)

    def add(self, name: str, x: Tensor, route: Route | None, y: Tensor | None = None) -> None:
        if name not in self.sums:
            self.sums[name] = x.new_zeros((len(route.offsets) - 1 if route else 1, x.shape[1]))
        self._ops.add_squares(self.sums[name], x, route)
        if route and route.weights is not None:
            tokens = route.offsets.diff()
        else:
            tokens = x.new_full((1,), len(x) // len(self.sums[name]), dtype=torch.int64)
        self.counts[name] = self.counts.get(name, 0) + tokens

    def entries(self) -> Iterator[tuple[str, Entry]]:
        for name, sums in self.sums.items():
            counts = self.counts[name].cpu().float().numpy()
            entry = Entry(sums.cpu().numpy().reshape(len(counts), -1), counts)  # heads make one long row
            if not np.isfinite(entry.sums).all():
                raise overflow(name)
            yield name, entry


class _ImatrixPass:
    """A text's pass that sums the squared inputs of every matmul in the layers, routers too."""

    def __init__(self, model: Model, chunks: Chunks) -> None:
        self._model = model
        self._chunks = chunks
        self._squares = Squares(model.ops)
        self.hooks = Hooks(matmul=self._squares.add)
        self.sums: dict[str, Resumable] = {"sums": self._squares.sums, "counts": self._squares.counts}
        batches = even_batches(torch.tensor(chunks), model.batch_tokens)
        self.sweep = Sweep(model, batches, substitutes=coarse_tensors(model, Q8_0))

    def finish(self, dataset: str, *, head: bool, planned: Mapping[str, Layout] | None) -> Imatrix:
        """Runs the remaining layers. A stopped run goes on from a snapshot."""
        model = self._model
        chunks = self._chunks
        with model.cache_entry("resume", "imatrix", chunks, model.ops.round_activations) as folder:
            snapshot = model.snapshot(folder, {"states": self.sweep, **self.sums})
            states = self.sweep.finish("Computing the imatrix", self.hooks, snapshot, planned or {})
            snapshot.discard()
        model.check_weights(planned=planned)
        if head and model.used_head:
            for x in states:
                self._squares.add(Role.OUTPUT.tensor(), model.head_input(x), None)
        return Imatrix(COMPUTED, dict(self._squares.entries()), (dataset,), len(chunks), len(chunks[0]))


def measure_imatrix(
    model: Model, chunks: Chunks, dataset: str, *, head: bool, planned: Mapping[str, Layout] | None = None
) -> Imatrix:
    """The imatrix of the layers and, with `head`, of the output head.

    The weights must fit any types that are `planned` for them.
    """
    return _ImatrixPass(model, chunks).finish(dataset, head=head, planned=planned)


def _cache_entry(model: Model, chunks: Chunks) -> AbstractContextManager[Path]:
    return model.cache_entry("imatrix", chunks, model.ops.round_activations)


def _store(imatrix: Imatrix, folder: Path) -> None:
    with array_writer(folder / _FILE) as add:
        for name, entry in imatrix.entries.items():
            add(name, np.column_stack([entry.counts, entry.sums]))


def cached_imatrix(
    model: Model, chunks: Chunks, dataset: str, planned: Mapping[str, Layout] | None = None
) -> Imatrix:
    """The imatrix with the head, from the cache if it is there."""
    with _cache_entry(model, chunks) as folder:
        if is_whole(folder / _FILE):
            with np.load(folder / _FILE) as saved:
                entries = {name: Entry(rows[:, 1:], rows[:, 0]) for name, rows in saved.items()}
            return Imatrix(COMPUTED, entries, (dataset,), len(chunks), len(chunks[0]))
        imatrix = measure_imatrix(model, chunks, dataset, head=True, planned=planned)
        _store(imatrix, folder)
        return imatrix


def imatrix_follower(model: Model, chunks: Chunks) -> Follower | None:
    """What measures the imatrix during another pass that checks the weights, unless the cache has it."""
    with _cache_entry(model, chunks) as folder:
        if is_whole(folder / _FILE):
            return None
    measuring = _ImatrixPass(model, chunks)

    def finish() -> None:
        with _cache_entry(model, chunks) as folder:
            _store(measuring.finish("", head=True, planned=None), folder)

    return Follower(f"imatrix-{key_of(chunks)}", measuring.sweep, finish, measuring.hooks, measuring.sums)
