"""What a way of rounding is given, and what it yields. Neither this nor a method imports torch, so that a dry
run can ask each for its needs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.codec import Encoder
from ggufsmith.runtime.needs import Estimator, Needs

if TYPE_CHECKING:
    from torch import Tensor

    from ggufsmith.calibrate.hessian import Drifted, Hessian
    from ggufsmith.runtime.backend import Backend


class Reads(IntEnum):
    """The statistics that a method needs. Each includes those before it."""

    IMATRIX = 1
    HESSIANS = 2
    DRIFT = 3


@dataclass(frozen=True)
class Statistics:
    """Of a stack of matrices. They serve all tiles that share its input, as does what a method derives from
    them and keeps in the `memo`. `scores` are those of calibrate/scores.py, and a tile holds whole heads."""

    backend: Backend
    hessian: Hessian
    drift: Drifted | None = None
    scores: Mapping[str, Tensor] = field(default_factory=dict)
    memo: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rounded:
    """Codes and scales, as `blocks` of [experts, rows, blocks, bytes]. A later method may change both in
    place. `peak` is the largest magnitude that was rounded."""

    type: BlockType
    blocks: Bytes
    peak: float

    @property
    def scales(self) -> list[NDArray[np.float16]]:
        """A view of each block's scale and of any minimum, as [experts, rows, blocks]."""
        return [self.blocks[..., at : at + 2].view(np.float16)[..., 0] for at in self.type.scales]

    @property
    def rows(self) -> Bytes:
        """As they stand in a file, one matrix after another."""
        return self.blocks.reshape(-1, self.blocks.shape[2] * self.type.bytes)


@dataclass
class Tile:
    """The same `rows` of each matrix in a stack, on their way to `type`. Methods fill in the last two
    fields."""

    name: str
    type: BlockType
    rows: slice
    stored: Bytes  # [experts, rows, bytes], in `stored_type`
    stored_type: BlockType
    encoder: Encoder
    importance: Floats | None = None  # [experts, columns]
    statistics: Statistics | None = None
    correction: Tensor | None = None  # [experts, columns, rows]: the aim is weights + correction' / Hessian
    rounded: Rounded | None = None

    @property
    def measured(self) -> Statistics:
        assert self.statistics, "the method must say that it reads Hessians"
        return self.statistics

    @cached_property
    def weights(self) -> Tensor:
        return self.decoded(self.stored, self.stored_type)

    @property
    def peak(self) -> float:
        low, high = self.weights.aminmax()
        return float(high.maximum(-low))

    def decoded(self, stack: Bytes, type: BlockType) -> Tensor:
        """[experts, rows, columns], as floats on the device."""
        ops, rows = self.measured.backend.ops, stack.reshape(stack.shape[0] * stack.shape[1], -1)
        layout = Layout((len(rows), rows.shape[1] // type.bytes * type.size), type)
        return ops.dequantize(ops.load(layout, rows)).view(*stack.shape[:2], -1)

    def finish(self, stack: Bytes, peak: float) -> None:
        """Takes each matrix's rounded rows."""
        self.rounded = Rounded(self.type, stack.reshape(*self.stored.shape[:2], -1, self.type.bytes), peak)


@dataclass(frozen=True)
class Method:
    """`needs` is for a whole plan and that many tokens of calibration, apart from measuring the original."""

    apply: Callable[[Tile], None]
    reads: Reads
    needs: Callable[[Estimator, Plan, int], Needs]
