"""Passes text through a model a sublayer at a time, and keeps what each matrix was applied to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from ggufsmith.base.progress import Advance, no_progress
from ggufsmith.calibrate.assignments import Assignments, BatchAssignments
from ggufsmith.calibrate.coarse import COARSE, coarse_tensors
from ggufsmith.calibrate.scores import score_hessians
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import Q5_0
from ggufsmith.formats.roles import layer_of
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.operands import Route
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.layers.attention import Attention
from ggufsmith.runtime.layers.loader import Hooks
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States
from ggufsmith.runtime.sweep import Sweep, even_batches


@dataclass
class Inputs:
    """What the matrices in `names` were all applied to, batch by batch.

    A row is a token or, unless `by_token`, one assignment of a token to an expert. `score_hessians` are those
    of calibrate/scores.py, by name.
    """

    names: list[str]
    batches: States
    by_token: bool = True
    matrices: int = 1
    of_experts: bool = False
    by_batch: list[BatchAssignments] = field(default_factory=list)
    score_hessians: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def assignments(self) -> Assignments:
        return Assignments.of(self.by_batch, self.matrices)

    def append(self, algebra: Algebra, x: Tensor, route: Route | None, context: int) -> None:
        """Adds a batch, whose chunks have `context` tokens."""
        self.by_batch.append(BatchAssignments(algebra, len(x), route, context))
        self.batches.append(x)


@dataclass(frozen=True)
class CapturedSublayer:
    """The `inputs` of a sublayer's matrices, in order of use. With a `depth` of None, it is the head."""

    depth: int | None
    index: int  # within its layer
    inputs: list[Inputs]


def layer_groups(model: Model) -> list[range]:
    """The model's depths, in groups after which no layer comes again.

    A group is one layer, or all iterations of a loop. The last is the head, with any MTP layers.
    """
    starts = [*range(model.depth + 2)]
    if loop := model.stream.loop:
        del starts[loop.start + 1 : loop.start + loop.count * (loop.end - loop.start)]
    return [range(*bounds) for bounds in pairwise(starts)]


class Capture(Sweep):
    """The calibration text's pass through the original model.

    The text meets coarse matrices, which have the most bits that AVX2 multiplies at its full speed. A pass
    `beside_rounded` matrices meets the exact ones, and leaves room on a GPU for the rounded model's states.
    Each layer's weights are checked first, also against the types that are `planned` for them.
    """

    def __init__(
        self,
        model: Model,
        chunks: Chunks,
        planned: Mapping[str, Layout] | None = None,
        *,
        beside_rounded: bool = False,
    ) -> None:
        super().__init__(
            model,
            even_batches(torch.tensor(chunks), model.batch_tokens),
            substitutes=None if beside_rounded else coarse_tensors(model, COARSE, Q5_0),
            host_bytes=model.memory.captured_inputs,
            gpu_bytes=model.memory.compared_states_on_gpu if beside_rounded else None,
        )
        self.context = len(chunks[0])
        self.planned = planned or {}

    @property
    def algebra(self) -> Algebra:
        return self.model.ops.algebra

    def sublayers(
        self, group: range, advance: Advance = no_progress, ahead: Sequence[int] = ()
    ) -> Iterator[CapturedSublayer]:
        """Moves the states through one of the `layer_groups`, and gives each sublayer when it has run.

        `states` are then that sublayer's results. Its inputs are dropped when the next one is asked for.
        The depths `ahead` are read during the group's last layer.
        """
        model = self.model
        recorder = InputRecorder(self, sets=len(group))
        for depth in group:
            model.read_ahead(depth, *([depth + 1] if depth + 1 in group else ahead))
            model.check_weights(depth, self.planned)
            if depth < model.depth:
                yield from self._layer(depth, recorder, len(group) > 1, advance)
                continue
            if inputs := self.head_inputs():
                yield CapturedSublayer(None, 0, [inputs])
            del inputs
            for mtp_depth in model.blueprint.mtp_depths:
                yield from self._layer(mtp_depth, recorder, False, no_progress)
            advance(1)

    def _layer(
        self, depth: int, recorder: "InputRecorder", is_looped: bool, advance: Advance
    ) -> Iterator[CapturedSublayer]:
        """A looped layer gathers the inputs of all its iterations, and gives them after the last."""
        blueprint = self.model.blueprint
        waiting = list(self.layer(depth, recorder.hooks).sublayers)
        count = len(waiting)
        for index in range(count):
            # Nothing keeps the sublayer, so its copies of the weights are freed before they are rounded.
            self.forward(waiting.pop(0), depth, lambda amount: advance(amount / count))
            self.require_finite()
            is_complete = not blueprint.recurs(depth) and (not is_looped or not waiting)
            inputs = recorder.take(blueprint.order[depth].layer) if is_complete else []
            yield CapturedSublayer(depth, index, inputs)
            inputs.clear()

    def head_inputs(self) -> Inputs | None:
        """What the head is applied to, once the states have passed the last layer. None without a head."""
        if not self.model.used_head:
            return None
        inputs = Inputs([self.model.used_head], self.keep())
        for x in self.normed():
            inputs.append(self.algebra, self.model.head_input(x), None, self.context)
        return inputs


class InputRecorder:
    """Keeps the inputs that its `hooks` are shown. That many `sets` of them share the memory of one."""

    def __init__(self, capture: Capture, sets: int = 1) -> None:
        self._blueprint = capture.model.blueprint
        self._algebra = capture.algebra
        self._context = capture.context
        self._new_states = partial(capture.keep, sets=sets)
        self.inputs: dict[str, Inputs] = {}  # by the name of the first matrix that takes each

    @property
    def hooks(self) -> Hooks:
        return Hooks(matmul=self.record_matmul, attention=self.record_attention)

    def record_matmul(self, name: str, x: Tensor, route: Route | None, y: Tensor | None) -> None:
        first_user = self._blueprint.input_of(name)
        if first_user != name:
            if name not in self.inputs[first_user].names:
                self.inputs[first_user].names.append(name)
            return
        if name not in self.inputs:
            inputs = Inputs([name], self._new_states(), by_token=not route or route.input_rows is not None)
            if route and route.token_indices is not None:
                inputs.matrices = len(route.offsets) - 1
                inputs.of_experts = route.weights is not None
            self.inputs[name] = inputs
        self.inputs[name].append(self._algebra, x.detach(), route, self._context)

    def record_attention(self, attention: Attention, q: Tensor, k: Tensor, batch: TokenBatch) -> None:
        for name, blocks in score_hessians(self._algebra, attention, q.detach(), k.detach(), batch).items():
            sums = self.inputs[self._blueprint.input_of(name)].score_hessians
            sums[name] = sums[name] + blocks if name in sums else blocks

    def take(self, layer: int) -> list[Inputs]:
        """Removes and gives the inputs of that layer's matrices, and of those outside the layers."""
        names = [name for name in self.inputs if layer_of(name) in (layer, None)]
        return [self.inputs.pop(name) for name in names]
