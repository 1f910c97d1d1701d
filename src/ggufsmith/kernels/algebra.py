"""What GPTQ asks of a backend, and the CPU's answer. Tensors are float32."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels import _core
from ggufsmith.kernels.codec import instruction_set, writable


class Algebra(ABC):
    SPAN = 256  # the most columns that are rounded in one call

    def place(self, x: NDArray[Any]) -> Tensor:
        return torch.from_numpy(x)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """a.T @ b"""
        c = b.new_zeros((a.shape[1], b.shape[1]))
        self.add_products(c, a, b)
        return c

    @abstractmethod
    def add_products(self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1, upper: bool = False) -> None:
        """c += factor * a.T @ b. With `upper`, only c's upper triangle need be right afterwards."""

    @abstractmethod
    def factor_block(self, h: Tensor) -> tuple[Tensor, Tensor] | None:
        """The upper triangular R whose R.T @ R has h's upper triangle, and the inverse of R.T, both on
        the host. None if there is no such R."""

    @abstractmethod
    def round_span(
        self, type: BlockType, values: Tensor, column: Tensor, importance: Tensor, push: Tensor
    ) -> Tensor:
        """Rounds values [places, rows] in place, and gives each row's blocks, on the host. The other
        arguments are the tables of encoders/feedback.h."""


class CpuAlgebra(Algebra):
    def __init__(self, threads: int) -> None:
        self._core = _core.Core(instruction_set(), threads)

    def add_products(self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1, upper: bool = False) -> None:
        b = b if b.stride(1) == 1 else b.contiguous()
        self._core.add_products(a.numpy(), b.numpy(), factor, upper, c.numpy())

    def factor_block(self, h: Tensor) -> tuple[Tensor, Tensor] | None:
        r, lower = h.clone(memory_format=torch.contiguous_format), torch.empty(h.shape)
        return (r, lower) if self._core.factor_block(r.numpy(), lower.numpy()) else None

    def round_span(
        self, type: BlockType, values: Tensor, column: Tensor, importance: Tensor, push: Tensor
    ) -> Tensor:
        out = torch.empty((values.shape[1], type.row_bytes(len(values))), dtype=torch.uint8)
        self._core.round_span(
            writable(type), values.numpy(), column.numpy(), importance.numpy(), push.numpy(), out.numpy()
        )
        return out
