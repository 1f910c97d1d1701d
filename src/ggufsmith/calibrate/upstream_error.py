"""Passes the same text through the part of a model that is already rounded, beside the original."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ggufsmith.arch.hadamard import Hadamard
from ggufsmith.base.progress import Advance
from ggufsmith.cache.snapshot import Resumable
from ggufsmith.calibrate.calibration import Calibration, InputGroup, MeasuredGroup, UpstreamError
from ggufsmith.calibrate.capture import Capture, CapturedSublayer, Inputs
from ggufsmith.calibrate.hessian import Hessian, in_parts, measure_hessian, split_assignments
from ggufsmith.formats.source import LazyTensor
from ggufsmith.kernels.operands import Route
from ggufsmith.runtime.layers.layer import Rewrite, Sublayer
from ggufsmith.runtime.layers.loader import NO_HOOKS, Hooks
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States


class _Comparison(NamedTuple):
    """A matrix's `inputs` in the rounded model, and the `error` of those inputs or `of_outputs`."""

    inputs: States
    error: States
    of_outputs: bool


class RoundedCalibration(Calibration):
    """The Hessians and the upstream error of the rounded model, whose finished tensors are `rounded`.

    Some of those are stored with `rotations`. All statistics are of the inputs before that rotation.
    The model has no experts, so its rows can be compared with the original's. Each group's tensors must be
    rounded before the next group is asked for.
    """

    def __init__(
        self, original: Capture, rounded: Mapping[str, LazyTensor], rotations: Mapping[str, Hadamard]
    ) -> None:
        self.model = original.model
        self._original = original
        self._rounded_tensors = rounded
        self._rotations = rotations
        self._rounded = copy(original)
        self._rounded.states = original.keep(original.states)

    @property
    def parts(self) -> dict[str, Resumable]:
        return {"original": self._original, "rounded": self._rounded}

    def advance(
        self, model: Model, depths: range, ahead: Sequence[int], progress: Advance
    ) -> Iterator[InputGroup]:
        assert model is self.model, "the rounded model stays on one device"
        for captured in self._original.sublayers(depths, progress, ahead):
            yield from (_RoundedGroup(self, captured, inputs) for inputs in captured.inputs)
            if captured.depth is not None:
                self._rounded.states = self._outputs(self._sublayer(captured))

    def _sublayer(
        self, captured: CapturedSublayer, hooks: Hooks = NO_HOOKS, unrounded: str | None = None
    ) -> Sublayer | Rewrite:
        """The captured sublayer, with those of its matrices that are rounded so far, but for `unrounded`."""
        assert captured.depth is not None
        names = (name for inputs in captured.inputs for name in inputs.names if name != unrounded)
        substitutes = {name: self._rounded_tensors[name] for name in names if name in self._rounded_tensors}
        rotations = {name: self._rotations[name] for name in substitutes if name in self._rotations}
        layer = self.model.layer(captured.depth, hooks, substitutes, rotations=rotations)
        return layer.sublayers[captured.index]

    def _outputs(self, sublayer: Sublayer | Rewrite) -> States:
        return self._original.keep(map(sublayer, self._rounded.states, self._original.batches))

    def _watched(self, captured: CapturedSublayer, name: str) -> tuple[Sublayer | Rewrite, States]:
        """The sublayer, and the states to which it appends that matrix's inputs whenever it runs."""
        inputs = self._original.keep()

        def record(matrix: str, x: Tensor, route: Route | None, y: Tensor | None) -> None:
            if matrix == name:
                inputs.append(x)

        return self._sublayer(captured, Hooks(matmul=record), unrounded=name), inputs

    def _inputs_of(self, captured: CapturedSublayer, name: str) -> States:
        """A matrix's inputs. If the first batch shows them to be the normed stream, only the norm is run."""
        sublayer, inputs = self._watched(captured, name)
        states = self._rounded.states
        batches = self._original.batches
        sublayer(states[0], batches[0])
        normed = sublayer.normed_input(states[0])
        takes_normed = normed is not None and len(inputs) == 1 and torch.equal(normed, inputs[0])
        for index in range(1, len(batches)):
            normed = sublayer.normed_input(states[index]) if takes_normed else None
            if normed is None:
                sublayer(states[index], batches[index])
            else:
                inputs.append(normed)
        return inputs

    def compare(self, captured: CapturedSublayer, original: Inputs) -> _Comparison:
        """Runs the rounded sublayer as far as it is rounded, to see what that group's matrices meet there."""
        keep = self._original.keep
        name = original.names[0]
        if captured.depth is None:
            inputs = keep(map(self.model.head_input, self._rounded.normed()))
        elif (
            original is captured.inputs[-1]
            and self.model.blueprint.blocks[captured.depth][captured.index].direct
        ):
            # This matrix's outputs go straight into the stream, so it can restore the whole of that.
            sublayer, inputs = self._watched(captured, name)
            streams = zip(self._original.states, self._outputs(sublayer), strict=True)
            scale = self.model.stream.residual_scale
            return _Comparison(inputs, keep((exact - rounded) / scale for exact, rounded in streams), True)
        else:
            inputs = self._inputs_of(captured, name)
        pairs = zip(original.batches, inputs, strict=True)
        return _Comparison(inputs, keep(exact - rounded for exact, rounded in pairs), False)


class _RoundedGroup(MeasuredGroup):
    def __init__(self, calibration: RoundedCalibration, captured: CapturedSublayer, inputs: Inputs) -> None:
        super().__init__(calibration.model, inputs)
        self._calibration = calibration
        self._captured = captured

    @cached_property
    def _comparison(self) -> _Comparison:
        return self._calibration.compare(self._captured, self.inputs)

    def column_blocks(self, model: Model) -> list[slice]:
        """The Hessian stays whole, since each of several blocks would correct the same upstream error."""
        return [slice(0, self.inputs.batches.width)]

    def hessian(self, matrices: slice, columns: slice) -> Hessian:
        return measure_hessian(self.model, self.inputs, self._comparison.inputs, matrices, columns)

    def upstream_error(self, matrices: slice) -> UpstreamError:
        inputs, error, of_outputs = self._comparison
        algebra = self.model.ops.algebra
        others, firsts = split_assignments(self.model, self.inputs, matrices)
        cross = algebra.zeros(others.matrices, inputs.width, error.width)
        for part in (*in_parts(self.inputs, others), firsts):
            x = part.gather(algebra, inputs, by_token=self.inputs.by_token)
            y = part.gather(algebra, error, by_token=of_outputs or self.inputs.by_token)
            algebra.add_grouped(cross, x, y, part.offsets)
        return UpstreamError(cross, of_outputs)
