"""Rounds a model a layer at a time, as the calibration text reaches each matrix."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

import numpy as np

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.progress import log
from ggufsmith.cache.journal import Journal
from ggufsmith.cache.store import free_bytes
from ggufsmith.calibrate.capture import stretches
from ggufsmith.calibrate.hessian import Group, Hessians
from ggufsmith.calibrate.statistics import StoredHessians, open_hessians
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.gguf_writer import TensorRows
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import Layout, Tensor
from ggufsmith.quant.efforts import Effort
from ggufsmith.quant.importance import note_coverage
from ggufsmith.quant.method import Reads, Statistics, Tile
from ggufsmith.quant.rounding import round_tensors
from ggufsmith.runtime.backend import Backend
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.needs import Estimator

_TILE = 1 << 24  # weights, at most
_MEMORY_FOR_A_WEIGHT = 200  # so that a tile and its copies take about a tenth


def _in_memory(layout: Layout, by_start: dict[int, Bytes]) -> Tensor:
    rows = np.concatenate([by_start[start] for start in sorted(by_start)])
    return Tensor(layout.shape, layout.type, lambda start, stop: rows[start:stop])


class _Rounder:
    def __init__(self, model: Model, backend: Backend, plan: Plan, effort: Effort, tokens: int) -> None:
        self._source, self._backend, self._plan, self._effort = model.source, backend, plan, effort
        self._tokens = tokens
        self._experts_seen: list[bool] = []

    def all_rows(
        self, hessians: Hessians | StoredHessians, journal: Journal
    ) -> Generator[TensorRows, None, None]:
        """Tensors that no text reaches, and those that stay floats, come last."""
        done = set()
        for rows in self._layers(hessians, journal):
            done.add(rows.name)
            yield rows
        note_coverage(sum(self._experts_seen), len(self._experts_seen))
        yield from round_tensors(
            self._source, self._plan, {}, self._backend.encoder, done, self._effort.without_hessians()
        )

    def _layers(self, hessians: Hessians | StoredHessians, journal: Journal) -> Iterator[TensorRows]:
        journal.resume()
        for depth in range(journal.done):
            with np.load(journal.results(depth)) as saved:
                self._experts_seen = saved["experts seen"].tolist()
                for start, _, name in (key.partition(" ") for key in saved if key != "experts seen"):
                    yield TensorRows(name, int(start), saved[f"{start} {name}"])
        for groups in hessians.layers("Calibrating" if hessians.sweeps else "Rounding", journal.done):
            with journal.layer() as add:
                for rows in (rows for group in groups for rows in self._group(group)):
                    add(f"{rows.start} {rows.name}", rows.data)
                    yield rows
                add("experts seen", np.array(self._experts_seen, bool))

    def _group(self, group: Group) -> Iterator[TensorRows]:
        choices, stored = self._plan.tensors, self._source.tensors
        names = [n for n in group.names if choices[n].type.quantized and choices[n].type != stored[n].type]
        # Types of one geometry come together, so that they share what a method derives for it.
        names.sort(key=lambda name: (choices[name].type.size, choices[name].type.sub_block))
        kept: dict[str, dict[int, Bytes]] = {name: {} for name in names}
        layouts = [stored[name] for name in names]
        for matrices in group.stacks(self._backend.stack_size(layouts, self._tokens)) if names else ():
            statistics = Statistics(
                self._backend,
                group.hessian(matrices),
                group.drift(matrices) if group.drift else None,
                group.scores,
            )
            if group.of_experts:
                self._experts_seen += (statistics.hessian.columns.tokens > 0).tolist() * len(names)
            for rows in (rows for name in names for rows in self._stack(name, matrices, statistics)):
                if group.rounded is not None:
                    kept[rows.name][rows.start] = rows.data
                yield rows
        if group.rounded is not None:
            group.rounded.update({name: _in_memory(choices[name], kept[name]) for name in names})

    def _stack(self, name: str, matrices: slice, statistics: Statistics) -> Iterator[TensorRows]:
        tensor, type = self._source.tensors[name], self._plan.tensors[name].type
        height, encoder = tensor.rows // tensor.matrices, self._backend.encoder
        tops = range(matrices.start * height, matrices.stop * height, height)
        importance = statistics.hessian.columns.diagonal.astype(np.float32)
        together = statistics.scores[name].shape[1] if name in statistics.scores else 32
        size = min(_TILE, self._backend.memory // _MEMORY_FOR_A_WEIGHT)
        step = max(1, size // tensor.columns // together) * together
        for start in range(0, height, step):
            rows = slice(start, min(start + step, height))
            stored = np.stack([tensor.read(top + start, top + rows.stop) for top in tops])
            tile = Tile(name, type, rows, stored, tensor.type, encoder, importance, statistics)
            for top, data in zip(tops, np.split(self._effort.round(tile).rows, len(tops)), strict=True):
                yield TensorRows(name, top + start, data)


@contextmanager
def round_layers(
    model: Model, backend: Backend, chunks: Chunks, plan: Plan, effort: Effort
) -> Iterator[Iterator[TensorRows]]:
    """All rows of the model. Until the block ends without an error, each finished layer stays in the cache,
    and the same call goes on from there."""
    types = {name: choice.type.name for name, choice in plan.tensors.items()}
    with (
        open_hessians(model, backend, chunks, drifted=effort.reads == Reads.DRIFT) as hessians,
        model.cache_entry("resume", chunks, types, effort.name, backend.activations) as folder,
    ):
        journal = Journal(folder, len(stretches(model)) - 1, hessians.sweeps)
        tokens = len(chunks) * len(chunks[0])
        size = Estimator(model.source, 1, backend.memory).journal(plan, tokens).resume
        if not journal.done and 2 * size >= free_bytes(folder):
            log.warning("the cache has no room to keep this run for resuming")
            journal.broken = True
        with closing(_Rounder(model, backend, plan, effort, tokens).all_rows(hessians, journal)) as rows:
            yield rows
        journal.discard()
