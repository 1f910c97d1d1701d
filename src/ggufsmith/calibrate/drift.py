"""Passes the same text through the part of a model that is already rounded, to see how far it has drifted."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import cache

from torch import Tensor

from ggufsmith.calibrate.capture import Capture, Captured, Inputs
from ggufsmith.calibrate.hessian import Drifted, Group, Hessian, Hessians
from ggufsmith.formats.source import Tensor as Stored
from ggufsmith.kernels.ops import Route
from ggufsmith.runtime.states import States


class _Reached(Exception):
    """The rest of the sublayer is not needed."""


class DriftedHessians(Hessians):
    """Those of the rounded model. It has no experts, so its rows can be compared with the original's."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._drifted = self.sweeps["rounded"] = copy(capture)
        self._drifted.states = capture.keep(capture.states)
        self._rounded: dict[str, Stored] = {}  # of the current sublayer

    def layers(self, title: str, first: int = 0) -> Iterator[Iterator[Group]]:
        return map(self._groups, self.capture.layers(title, first))

    def _groups(self, layer: Iterator[Captured]) -> Iterator[Group]:
        for captured in layer:
            yield from (self._group(captured, inputs) for inputs in captured.inputs)
            if captured.depth is not None:
                self._drifted.states = self._run(captured, captured.depth, None, stop=False)[1]
            self._rounded.clear()

    def _group(self, captured: Captured, inputs: Inputs) -> Group:
        compared = cache(lambda: self._compare(captured, inputs))

        def hessian(matrices: slice) -> Hessian:
            return self.hessian(inputs, compared()[0], matrices)

        def drift(matrices: slice) -> Drifted:
            (met, lost, of_outputs), (others, firsts) = compared(), self.visits(inputs, matrices)
            cross = self.algebra.zeros(others.matrices, met.width, lost.width)
            for piece in (*self.pieces(inputs, others), firsts):
                x = piece.gather(self.algebra, met, by_token=inputs.by_token)
                y = piece.gather(self.algebra, lost, by_token=of_outputs or inputs.by_token)
                self.algebra.add_grouped(cross, x, y, piece.offsets)
            return Drifted(cross, of_outputs)

        later = None if captured.depth is None else self._rounded  # nothing follows the head
        return Group(inputs.names, inputs.matrices, inputs.of_experts, inputs.scores, hessian, drift, later)

    def _compare(self, captured: Captured, inputs: Inputs) -> tuple[States, States, bool]:
        """What the matrices meet in the rounded model, what is lost, and whether that is of their outputs."""
        original, depth, is_last = self.capture, captured.depth, inputs is captured.inputs[-1]
        if depth is None:
            met = original.keep(map(original.model.head_input, self._drifted.normed()))
        elif is_last and original.model.blueprint.blocks[depth][captured.sublayer].direct:
            met, results = self._run(captured, depth, inputs.names[0], stop=False)
            scale, pairs = original.model.stream.residual_scale, zip(original.states, results, strict=True)
            return met, original.keep((a - b) / scale for a, b in pairs), True
        else:
            met = self._run(captured, depth, inputs.names[0], stop=True)[0]
        return met, original.keep(a - b for a, b in zip(inputs.batches, met, strict=True)), False

    def _run(
        self, captured: Captured, depth: int, watched: str | None, *, stop: bool
    ) -> tuple[States, States]:
        """The rounded sublayer: the inputs of the `watched` matrix and, unless it is to `stop` there, its
        results."""
        met, results = self.capture.keep([]), self.capture.keep([])

        def observe(name: str, x: Tensor, route: Route | None) -> None:
            if name == watched:
                met.append(x)
                if stop:
                    raise _Reached

        sublayer = self.capture.model.layer(depth, observe, self._rounded).sublayers[captured.sublayer]
        for index, batch in enumerate(self.capture.batches):
            with suppress(_Reached):
                results.append(sublayer(self._drifted.states[index], batch))
        return met, results
