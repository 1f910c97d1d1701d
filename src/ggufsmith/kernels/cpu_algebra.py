"""The compiled core's overrides of the linear algebra.

Unlike a BLAS, they give the same bits on every CPU.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.algebra import Algebra, Item, Offsets, Result
from ggufsmith.kernels.devices import HOST

_CLEARED_AT_ONCE = 1 << 20  # values, by one thread
_VALUES_IN_CACHE = 1 << 17  # of one tensor, that one thread takes at a time


class CpuAlgebra(Algebra):
    def __init__(self, threads: int) -> None:
        super().__init__(HOST, threads)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        listed = [*items]
        return self._map_on_threads(function, listed) if len(listed) > 1 else super().map(function, listed)

    def by_rows(self, function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
        rows = len(tensors[0])
        step = max(1, _VALUES_IN_CACHE * rows // max(1, *(x.numel() for x in tensors)))
        if step >= rows:
            return function(*tensors)
        results: list[Tensor] = []
        allocating = threading.Lock()

        def run(start: int) -> None:
            tile = slice(start, start + step)
            parts = function(*(x[tile] for x in tensors))
            with allocating:
                if not results:
                    results.extend(part.new_empty((rows, *part.shape[1:])) for part in parts)
            for result, part in zip(results, parts, strict=True):
                result[tile] = part

        self.map(run, range(0, rows, step))
        return results

    def zeros(self, *shape: int) -> Tensor:
        x = np.empty(shape, np.float32)  # numpy asks for huge pages, and torch does not
        flat = x.reshape(-1)
        self.map(
            lambda start: flat[start : start + _CLEARED_AT_ONCE].fill(0), range(0, x.size, _CLEARED_AT_ONCE)
        )
        return torch.from_numpy(x)

    def sums(self, x: Tensor) -> Tensor:
        """numpy adds in the same order on every processor, and torch does not."""
        return torch.from_numpy(x.numpy().sum(-1, np.float64, keepdims=True)).float()

    def subtract(self, x: Tensor, y: Tensor) -> None:
        for left, right in zip(x.numpy(), y.numpy(), strict=True):
            self._core.add(left, right, -1, left)

    def gather(
        self, x: Tensor, rows: Tensor | None = None, columns: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        if out is None:
            height = x.shape[1] if rows is None else rows.shape[1]
            width = x.shape[2] if columns is None else columns.shape[1]
            out = torch.from_numpy(np.empty((len(x), height, width), np.float32))
        for index in range(len(x) if out.numel() else 0):
            own_rows = None if rows is None else rows[index].numpy()
            own_columns = None if columns is None else columns[index].numpy()
            self._core.gather(x[index].numpy(), own_rows, own_columns, out[index].numpy())
        return out

    def add_products(
        self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1, upper: bool = False, rough: bool = False
    ) -> None:
        b = b if b.stride(2) == 1 else self.gather(b)
        for out, left, right in zip(c.numpy(), a.numpy(), b.numpy(), strict=True):
            self._core.add_products(left, right, factor, upper, out, round_operands=rough)

    def add_grouped(self, c: Tensor, a: Tensor, b: Tensor, offsets: Offsets, upper: bool = False) -> None:
        for out, (start, stop) in zip(c.numpy(), pairwise(offsets), strict=True):
            self._core.add_products(a.numpy()[start:stop], b.numpy()[start:stop], 1, upper, out)

    def add_moments(self, c: Tensor, x: Tensor, offsets: Offsets) -> None:
        for out, (start, stop) in zip(c.numpy(), pairwise(offsets), strict=True):
            self._core.add_moments(x[start:stop].contiguous().numpy(), out)

    def add_weighted_squares(self, c: Tensor, x: Tensor, weights: Tensor, offsets: Offsets) -> None:
        """It adds as torch does, since sensitivities need not be the same on every processor."""
        width = max(1, _VALUES_IN_CACHE * len(c) // max(1, len(x)))

        def add_band(task: tuple[int, int]) -> None:
            matrix, left = task
            rows = slice(offsets[matrix], offsets[matrix + 1])
            columns = slice(left, left + width)
            c[matrix, columns] += x[rows, columns].square().mul_(weights[rows, None]).sum(0)

        self.map(add_band, product(range(len(c)), range(0, x.shape[1], width)))

    def add_grouped_product(self, c: Tensor, x: Tensor, matrices: Tensor, offsets: Offsets) -> None:
        for matrix, (start, stop) in zip(matrices.numpy(), pairwise(offsets), strict=True):
            self._core.add_products(x.numpy()[start:stop].T, matrix, 1, False, c.numpy()[start:stop])

    def factor_blocks(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._factor_on_host(h)

    def round_span(self, type: BlockType, values: Tensor, *tables: Tensor, check: bool = False) -> Tensor:
        return self._round_on_host(type, values, *tables)
