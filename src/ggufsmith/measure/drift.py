"""Passes the same text through the part of a model that is already rounded, to see how far it has drifted."""

from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Tensor as Stored
from ggufsmith.kernels.ops import Route
from ggufsmith.measure.recording import Inputs, Stage, Walk
from ggufsmith.runtime.states import States


@dataclass(frozen=True)
class Misses:
    """`inputs` are what a matrix meets in the rounded model. `lost` is what they lack of the original's
    or, with `of_outputs`, what the matrix would have to add to its outputs to bring the stream back to
    the original's."""

    inputs: States
    lost: States
    of_outputs: bool


class _Reached(Exception):
    """The rest of the step is not needed."""


class Drift:
    """`rounded` takes the current stage's tensors as they are done. Tokens keep the experts that they have
    in the original, so that the rows of the two models can be compared."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self.stream = walk, walk.keep(walk.stream)
        self.rounded: dict[str, Stored] = {}

    def _run(self, stage: Stage, depth: int, watched: str | None, *, stop: bool) -> tuple[States, States]:
        walk, original = self._walk, self._walk.model
        seen, results = walk.keep([]), walk.keep([])
        routers = {
            name: inputs
            for inputs in stage.inputs
            for name in inputs.names
            if name == Role.ROUTER.tensor(depth)
        }

        def observe(name: str, x: Tensor, route: Route | None) -> Tensor | None:
            if name == watched:
                seen.append(x)
                if stop:
                    raise _Reached
            return routers[name].batches[index] if name in routers else None

        step = original.layer(depth, observe, self.rounded).steps[stage.step]
        for index, span in enumerate(walk.spans):
            with suppress(_Reached):
                results.append(step(self.stream[index], span))
        return seen, results

    def misses(self, stage: Stage, inputs: Inputs) -> Misses:
        walk = self._walk
        if stage.depth is None:
            seen = walk.keep(map(walk.model.final_norm, self.stream))
        elif inputs is stage.inputs[-1] and walk.model.blueprint.blocks[stage.depth][stage.step].direct:
            seen, results = self._run(stage, stage.depth, inputs.names[0], stop=False)
            scale = walk.model.stream.residual_scale
            return Misses(
                seen, walk.keep((a - b) / scale for a, b in zip(walk.stream, results, strict=True)), True
            )
        else:
            seen = self._run(stage, stage.depth, inputs.names[0], stop=True)[0]
        return Misses(seen, walk.keep(a - b for a, b in zip(inputs.batches, seen, strict=True)), False)

    def finish(self, stage: Stage) -> None:
        if stage.depth is not None:
            self.stream = self._run(stage, stage.depth, None, stop=False)[1]
        self.rounded.clear()
