"""A case of the suite, and the error that it may have."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.ops import Ops

# Errors are the norm of the difference over the norm of the reference.
FLOAT32 = 2e-6


class CaseInputs:
    """Gives each backend the same random values, in its own form. `exact` inputs are float64."""

    def __init__(self, ops: Ops, *, exact: bool = False) -> None:
        self.ops = ops
        self.exact = exact
        self._random = torch.Generator().manual_seed(0)

    def on_host(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def put(self, x: Tensor) -> Tensor:
        return x.double() if self.exact and x.is_floating_point() else self.ops.to_device(x)

    def normal(self, *shape: int, spread: float = 1) -> Tensor:
        return self.put(self.on_host(*shape) * spread)

    def indices(self, below: int, *shape: int) -> Tensor:
        return self.put(torch.randint(below, shape, generator=self._random))


Run = Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    """`prepare` makes the inputs and gives the operation. `on_gpu` is the error that FP16 may have,
    and `rounding` whether the backend is to round activations."""

    op: str
    type: BlockType
    shape: str
    prepare: Callable[[CaseInputs], Run]
    on_gpu: float = FLOAT32
    rounding: bool = False

    def __str__(self) -> str:
        return f"{self.op}-{self.type}-{self.shape}"

    def allowed(self, ops: Ops) -> float:
        if self.on_gpu == 0:
            return 0
        if isinstance(ops, CpuOps) or self.on_gpu == FLOAT32:
            return FLOAT32
        return 8 * self.on_gpu if ops.half == torch.bfloat16 else self.on_gpu  # BF16 has three bits fewer

    def result(self, ops: Ops) -> Tensor:
        return self.prepare(CaseInputs(ops))().cpu()

    def error(self, result: Tensor) -> float:
        expected = self.prepare(CaseInputs(Ops(), exact=True))().double()
        if result.shape != expected.shape:
            return math.inf
        return float(((result - expected).norm() / expected.norm()).nan_to_num(math.inf, math.inf))
