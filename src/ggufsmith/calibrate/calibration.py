"""What GPTQ asks of calibration: a layer's matrices, in groups that share an input, with their Hessians."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.progress import Advance
from ggufsmith.cache.snapshot import Resumable
from ggufsmith.calibrate.capture import Capture, Inputs
from ggufsmith.calibrate.hessian import Hessian, measure_hessian
from ggufsmith.formats.source import Layout
from ggufsmith.runtime.hessian_blocks import hessian_blocks
from ggufsmith.runtime.model import Model


@dataclass(frozen=True)
class UpstreamError:
    """How far a stack's inputs are from the original's, in a model whose earlier matrices are rounded.

    `cross` is the sum of x' y, for the stack's inputs x there. y is what those lack of the original's inputs
    or, with `of_outputs`, what the stack would have to add to its outputs to restore the original's stream.
    """

    cross: Tensor  # [matrices, columns, columns or rows]
    of_outputs: bool


class InputGroup(ABC):
    """Tensors that share their input. Each is a stack of that many `matrices`.

    Statistics are computed when they are asked for, and for a slice of the stack, since they are large.
    """

    def __init__(
        self, names: list[str], matrices: int, of_experts: bool, score_hessians: Mapping[str, Tensor]
    ) -> None:
        self.names = names
        self.matrices = matrices
        self.of_experts = of_experts
        self.score_hessians = score_hessians

    @abstractmethod
    def hessian(self, matrices: slice, columns: slice) -> Hessian:
        """The Hessians of some matrices, for one of the `column_blocks`."""

    def column_blocks(self, model: Model) -> list[slice]:
        """The ranges of the columns that each have a Hessian. Errors are not fed from one to another."""
        return hessian_blocks(model.source.tensors[self.names[0]].columns, model.settings.hidden)

    @property
    @abstractmethod
    def met_tokens(self) -> NDArray[np.bool_]:
        """Whether each matrix of the stack met any token."""

    def upstream_error(self, matrices: slice) -> UpstreamError | None:
        """The error of the rounded layers before, or None if only the original model was run."""
        return None

    def slices(self, model: Model, tensors: list[Layout], tokens: int) -> list[slice]:
        """The stack in slices that are measured and rounded at once, for those of the group's tensors.

        A CPU gains nothing by more than one expert. A GPU takes as many as fit, if each met every token.
        """
        columns = tensors[0].columns
        rows = max(tensor.rows // tensor.matrices for tensor in tensors)
        bytes_for_an_expert = 4 * columns * (3 * columns + 2 * tokens + 5 * rows)
        size = max(1, model.memory.expert_stack // bytes_for_an_expert)
        return [slice(start, min(start + size, self.matrices)) for start in range(0, self.matrices, size)]


class Calibration(ABC):
    """A source of Hessians, which goes through a model's `layer_groups` in order."""

    @property
    def parts(self) -> dict[str, Resumable]:
        """What a snapshot must hold for it to go on from between two layer groups."""
        return {}

    @abstractmethod
    def advance(
        self, model: Model, depths: range, ahead: Sequence[int], progress: Advance
    ) -> Iterator[InputGroup]:
        """Goes through one layer group, on that model's device, which reads the depths `ahead` meanwhile.

        An input group holds its inputs in memory until it is dropped.
        """


class NoCalibration(Calibration):
    """For a pass in which every file is rounded to nearest."""

    def advance(
        self, model: Model, depths: range, ahead: Sequence[int], progress: Advance
    ) -> Iterator[InputGroup]:
        progress(len(depths))
        return iter(())


class MeasuredGroup(InputGroup):
    def __init__(self, model: Model, inputs: Inputs) -> None:
        super().__init__(inputs.names, inputs.matrices, inputs.of_experts, inputs.score_hessians)
        self.model = model
        self.inputs = inputs

    def hessian(self, matrices: slice, columns: slice) -> Hessian:
        return measure_hessian(self.model, self.inputs, self.inputs.batches, matrices, columns)

    @property
    def met_tokens(self) -> NDArray[np.bool_]:
        assignments = self.inputs.assignments
        return assignments.where(~assignments.table["first"]).effective_tokens > 0


class OriginalCalibration(Calibration):
    """The Hessians of the original model, measured as a text passes through it."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    @property
    def parts(self) -> dict[str, Resumable]:
        return {"original": self._capture}

    def advance(
        self, model: Model, depths: range, ahead: Sequence[int], progress: Advance
    ) -> Iterator[InputGroup]:
        self._capture.move_to(model)
        for sublayer in self._capture.sublayers(depths, progress, ahead):
            yield from (MeasuredGroup(model, inputs) for inputs in sublayer.inputs)
