"""A case of the suite, and how it is judged."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.ops import Ops
from ggufsmith.kernels.reference import ReferenceOps

# Errors are the norm of the difference over the norm of the reference.
FLOAT32 = 2e-6


class Inputs:
    """Gives each backend the same random values, in its own form."""

    def __init__(self, ops: Ops) -> None:
        self.ops, self.exact = ops, isinstance(ops, ReferenceOps)
        self._random = torch.Generator().manual_seed(0)

    def on_host(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def put(self, x: Tensor) -> Tensor:
        return x.double() if self.exact and x.is_floating_point() else self.ops.place(x)

    def normal(self, *shape: int, spread: float = 1) -> Tensor:
        return self.put(self.on_host(*shape) * spread)

    def picks(self, below: int, *shape: int) -> Tensor:
        return self.put(torch.randint(below, shape, generator=self._random))


Run = Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    """`prepare` makes the inputs and gives the operation. `on_gpu` is the error that a GPU may have,
    and `rounding` whether the backend is to round activations."""

    op: str
    type: BlockType
    shape: str
    prepare: Callable[[Inputs], Run]
    on_gpu: float = FLOAT32
    rounding: bool = False

    def __str__(self) -> str:
        return f"{self.op}-{self.type}-{self.shape}"

    def allowed(self, ops: Ops) -> float:
        return 0 if self.on_gpu == 0 else FLOAT32 if ops.name == "cpu" else self.on_gpu

    def result(self, ops: Ops) -> Tensor:
        return self.prepare(Inputs(ops))().cpu()

    def error(self, result: Tensor) -> float:
        expected = self.result(ReferenceOps()).double()
        if result.shape != expected.shape:
            return math.inf
        return float(((result - expected).norm() / expected.norm()).nan_to_num(math.inf, math.inf))
