"""The efforts `balanced` and `best`: error feedback for each matrix, as text passes through the model."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ggufsmith.base.inputs import Bytes
from ggufsmith.base.progress import log
from ggufsmith.formats.gguf_writer import WriteRows
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Layout
from ggufsmith.formats.source import Tensor as Stored
from ggufsmith.kernels.algebra import Algebra, product
from ggufsmith.measure.drift import Drift, Misses
from ggufsmith.measure.hessians import Statistics
from ggufsmith.measure.recording import Inputs, Walk
from ggufsmith.quant.feedback import Feedback, nesting
from ggufsmith.quant.hessian import TIED_DAMPING
from ggufsmith.quant.rounding import warn_of_clipping

_TILE = 1 << 24  # weights
_CORRECTION = 0.5  # of the error from upstream. All of it would fit the calibration text too closely.


class Rounder:
    """With `correcting`, each matrix also makes up for the errors of those before it."""

    def __init__(self, walk: Walk, algebra: Algebra, plan: Plan, write: WriteRows, correcting: bool) -> None:
        self._walk, self._algebra, self._plan, self._write = walk, algebra, plan, write
        self._drift = Drift(walk) if correcting else None
        self._peaks: dict[str, float] = {}
        self._experts_seen: list[bool] = []

    def run(self) -> set[str]:
        """Gives the names of the tensors that it wrote."""
        drift, stored = self._drift, self._walk.model.source.tensors
        for stage in self._walk.stages("Calibrating"):
            for inputs in stage.inputs:
                types = {name: self._plan.tensors[name].type for name in inputs.names}
                if names := [
                    name for name, type in types.items() if type.quantized and type != stored[name].type
                ]:
                    self._round(inputs, names, drift.misses(stage, inputs) if drift else None)
            if drift:
                drift.finish(stage)
        if seen := self._experts_seen:
            rest = "; the rest get neutral weights" * (not all(seen))
            log.info(f"expert coverage: {sum(seen)} of {len(seen)} matrices saw tokens{rest}")
        warn_of_clipping(self._plan, self._peaks)
        return set(self._peaks)

    def _round(self, inputs: Inputs, names: list[str], misses: Misses | None) -> None:
        kept: dict[str, list[Bytes]] = {name: [] for name in names}
        for matrix in range(inputs.matrices):
            statistics = Statistics(self._walk, self._algebra, inputs, matrix)
            hessian = statistics.hessian(misses)
            if names == [Role.EMBEDDING.tensor()]:
                hessian = replace(hessian, damping=TIED_DAMPING)
            self._experts_seen += [hessian.tokens > 0] * len(names) * inputs.of_experts
            cross = statistics.cross(misses) * _CORRECTION if misses else None
            for runs in dict.fromkeys(nesting(self._plan.tensors[name].type) for name in names):
                feedback = Feedback(self._algebra, hessian, runs)
                for name in names:
                    if nesting(self._plan.tensors[name].type) == runs:
                        kept[name] += self._round_matrix(name, matrix, feedback, cross, misses)
        for name, parts in kept.items():
            if self._drift and parts:
                self._drift.rounded[name] = _in_memory(self._plan.tensors[name], np.concatenate(parts))

    def _round_matrix(
        self, name: str, matrix: int, feedback: Feedback, cross: Tensor | None, misses: Misses | None
    ) -> list[Bytes]:
        """Gives its rows where later matrices will be corrected for them."""
        choice, kept = self._plan.tensors[name], []
        height = choice.rows // choice.matrices
        for start, stop in Layout((height, choice.columns), choice.type).tiles(_TILE):
            weights, pull = (
                self._walk.model.weights(name, matrix * height + start, matrix * height + stop),
                None,
            )
            self._peaks[name] = max(self._peaks.get(name, 0), float(weights.abs().max()))
            if misses and cross is not None:
                pull = (
                    cross[:, start:stop] if misses.of_outputs else product(self._algebra, cross.T, weights.T)
                )
            rows = feedback.round(weights, choice.type, pull)
            self._write(name, matrix * height + start, rows)
            kept += [rows] if misses and name != self._walk.model.head_name else []
        return kept


def _in_memory(layout: Layout, rows: Bytes) -> Stored:
    return Stored(layout.shape, layout.type, lambda start, stop: rows[start:stop])
