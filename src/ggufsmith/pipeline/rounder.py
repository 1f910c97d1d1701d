"""The efforts `balanced` and `best`: error feedback for each matrix, a layer at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from ggufsmith.base.arrays import Bytes
from ggufsmith.base.progress import log
from ggufsmith.base.store import free_bytes
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.array_file import AddArray
from ggufsmith.formats.blocks import refuse_clipping
from ggufsmith.formats.gguf_writer import WriteRows
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Layout
from ggufsmith.formats.source import Tensor as Stored
from ggufsmith.kernels.algebra import Algebra, product
from ggufsmith.measure.caching import model_entry
from ggufsmith.measure.drift import Drift, Misses
from ggufsmith.measure.hessians import Group, Products, group_of
from ggufsmith.measure.journal import Journal, Streaming
from ggufsmith.measure.recording import Stage, Walk
from ggufsmith.measure.stored_hessians import stored_hessians
from ggufsmith.quant.feedback import Feedback, nesting
from ggufsmith.quant.hessian import TIED_DAMPING
from ggufsmith.runtime.model import Model

_TILE = 1 << 24  # weights
_CORRECTION = 0.5  # of the error from upstream. All of it would fit the calibration text too closely.

# From a matrix's number in its stack to what pulls on each tile of it: see Feedback.round.
Pulls = Callable[[int], Callable[[Tensor, slice], Tensor]]


class _Rounder:
    def __init__(self, model: Model, algebra: Algebra, plan: Plan, write: WriteRows) -> None:
        self._model, self._algebra, self._plan, self._write = model, algebra, plan, write
        self._written: list[str] = []
        self._experts_seen: list[bool] = []
        self._note: AddArray

    def replay(self, journal: Journal) -> None:
        for depth in range(journal.done):
            with np.load(journal.results(depth)) as saved:
                self._written, self._experts_seen = json.loads(str(saved["facts"]))
                for start, _, name in (key.partition(" ") for key in saved if key != "facts"):
                    self._write(name, int(start), saved[f"{start} {name}"])

    @contextmanager
    def layer(self, journal: Journal) -> Iterator[None]:
        with journal.layer() as self._note:
            yield
            self._note("facts", np.array(json.dumps([self._written, self._experts_seen])))

    def finish(self) -> set[str]:
        """Gives the names of the tensors that it wrote."""
        if seen := self._experts_seen:
            rest = "; the rest get neutral weights" * (not all(seen))
            log.info(f"expert coverage: {sum(seen)} of {len(seen)} matrices saw tokens{rest}")
        return set(self._written)

    def _changed(self, names: list[str]) -> list[str]:
        stored, types = self._model.source.tensors, {name: self._plan.tensors[name].type for name in names}
        return [name for name, type in types.items() if type.quantized and type != stored[name].type]

    def round_stages(self, walk: Walk, stages: Iterable[Stage], drift: Drift | None) -> None:
        """With a `drift`, each matrix also makes up for the errors of those before it."""
        for stage in stages:
            for inputs in (inputs for inputs in stage.inputs if self._changed(inputs.names)):
                if drift is None:
                    self.round(group_of(walk, self._algebra, inputs))
                    continue
                misses = drift.misses(stage, inputs)
                pulls = partial(self._pulls, partial(Products, walk, self._algebra, inputs), misses)
                drift.rounded |= self.round(group_of(walk, self._algebra, inputs, misses), pulls)
                del misses, pulls
            if drift:
                drift.finish(stage)

    def _pulls(
        self, products: Callable[[int], Products], misses: Misses, matrix: int
    ) -> Callable[[Tensor, slice], Tensor]:
        cross = products(matrix).cross(misses) * _CORRECTION
        if misses.of_outputs:
            return lambda weights, rows: cross[:, rows]
        return lambda weights, rows: product(self._algebra, cross.T, weights.T)

    def round(self, group: Group, pulls: Pulls | None = None) -> dict[str, Stored]:
        """With `pulls`, gives the rounded tensors that later matrices will be corrected for."""
        names, choices = self._changed(group.names), self._plan.tensors
        kept: dict[str, list[Bytes]] = {name: [] for name in names if pulls and name != self._model.head_name}
        for matrix in range(group.matrices if names else 0):
            hessian = group.hessian(matrix)
            if names == [Role.EMBEDDING.tensor()]:
                hessian = replace(hessian, damping=TIED_DAMPING)
            self._experts_seen += [hessian.tokens > 0] * len(names) * group.of_experts
            pull = pulls(matrix) if pulls else None
            for runs in dict.fromkeys(nesting(choices[name].type) for name in names):
                feedback = Feedback(self._algebra, hessian, runs)
                for name in (name for name in names if nesting(choices[name].type) == runs):
                    for rows in self._round_matrix(name, matrix, feedback, pull):
                        kept.get(name, []).append(rows)
        return {name: _in_memory(choices[name], np.concatenate(parts)) for name, parts in kept.items()}

    def _round_matrix(
        self, name: str, matrix: int, feedback: Feedback, pull: Callable[[Tensor, slice], Tensor] | None
    ) -> Iterator[Bytes]:
        choice = self._plan.tensors[name]
        self._written += [] if matrix else [name]
        top = matrix * (height := choice.rows // choice.matrices)
        for start, stop in Layout((height, choice.columns), choice.type).tiles(_TILE):
            weights = self._model.weights(name, top + start, top + stop)
            refuse_clipping(name, choice.type, float(weights.abs().max()))
            rows = feedback.round(weights, choice.type, pull(weights, slice(start, stop)) if pull else None)
            self._write(name, top + start, rows)
            self._note(f"{top + start} {name}", rows)
            yield rows


def _in_memory(layout: Layout, rows: Bytes) -> Stored:
    return Stored(layout.shape, layout.type, lambda start, stop: rows[start:stop])


@contextmanager
def error_feedback(
    model: Model, algebra: Algebra, chunks: Chunks, memory: int, plan: Plan, *, correcting: bool
) -> Iterator[Callable[[WriteRows], set[str]]]:
    """Yields what rounds and writes the matrices, and gives their names. Until the block ends without an
    error, each finished layer stays in the cache, and the same call goes on from there."""
    types = {name: choice.type.name for name, choice in plan.tensors.items()}
    with (
        nullcontext() if correcting else stored_hessians(model, algebra, chunks) as stored,
        model_entry("resume", model, chunks, types, correcting) as folder,
    ):
        walk = None if stored else Walk(model, chunks, memory)
        drift = Drift(walk) if walk and correcting else None
        owners: dict[str, Streaming | None] = {"walk": walk, "drift": drift}
        journal = Journal(folder, model.settings.layers, {key: it for key, it in owners.items() if it})
        size = sum(choice.bytes for choice in plan.tensors.values())
        size += 16 * len(chunks) * len(chunks[0]) * model.settings.hidden
        if not journal.done and 2 * size >= free_bytes(folder):
            log.warning("the cache has no room to keep this run for resuming")
            journal.broken = True

        def run(write: WriteRows) -> set[str]:
            rounder = _Rounder(model, algebra, plan, write)
            journal.resume(walk)
            rounder.replay(journal)
            for groups in stored.layers("Rounding", journal.done) if stored else ():
                with rounder.layer(journal):
                    for group in groups:
                        rounder.round(group)
            if walk:
                for stages in walk.layers("Calibrating", journal.done):
                    with rounder.layer(journal):
                        rounder.round_stages(walk, stages, drift)
            return rounder.finish()

        yield run
        journal.discard()
