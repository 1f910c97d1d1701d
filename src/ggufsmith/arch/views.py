"""Tensors seen in other arrangements. Every view is lazy, and reads by rows."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.source import LazyTensor

Order = NDArray[np.int64]


def select_rows(tensor: LazyTensor, order: Order, first: int = 0) -> LazyTensor:
    """The rows `first + order`."""

    def read(start: int, stop: int) -> Bytes:
        wanted = order[start:stop] + first
        top = int(wanted.min())
        return tensor.read(top, int(wanted.max()) + 1)[wanted - top]

    return LazyTensor((len(order), tensor.columns), tensor.type, read)


def select_columns(tensor: LazyTensor, order: Order) -> LazyTensor:
    def read(start: int, stop: int) -> Bytes:
        values = tensor.read(start, stop).view(f"u{tensor.type.bytes}")
        return np.take(values, order, 1).view(np.uint8)

    return LazyTensor((*tensor.shape[:-1], len(order)), tensor.type, read)


def join_rows(parts: Sequence[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    tops = [0, *accumulate(part.rows for part in parts)]

    def read(start: int, stop: int) -> Bytes:
        pieces = [
            parts[i].read(max(start, tops[i]) - tops[i], min(stop, tops[i + 1]) - tops[i])
            for i in range(bisect_right(tops, start) - 1, bisect_left(tops, stop))
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return LazyTensor(shape, parts[0].type, read)


def join_each_matrix(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Stacks of equally many matrices as one stack, each of whose matrices has the parts' rows in turn."""
    first = parts[0]
    heights = [part.rows // part.matrices for part in parts]
    pieces = [
        select_rows(part, np.arange(height), matrix * height)
        for matrix in range(first.matrices)
        for part, height in zip(parts, heights, strict=True)
    ]
    return join_rows(pieces, (*first.shape[:-2], sum(heights), first.columns))


def reshape(tensor: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    """A tensor whose rows change in length is read whole, so it should be small."""
    if shape[-1] == tensor.columns:
        return LazyTensor(shape, tensor.type, tensor.read)
    rows = math.prod(shape[:-1])
    return LazyTensor(shape, tensor.type, lambda start, stop: tensor.read_all().reshape(rows, -1)[start:stop])


@lru_cache(maxsize=2)  # so that the tiles of a matrix share one reading of it
def _transposed_matrix(tensor: LazyTensor, matrix: int) -> Bytes:
    height = tensor.shape[-2]
    values = tensor.read(matrix * height, (matrix + 1) * height).view(f"u{tensor.type.bytes}")
    return np.ascontiguousarray(values.T).view(np.uint8)


def transpose(tensor: LazyTensor) -> LazyTensor:
    """A view with each matrix transposed."""
    *stack, rows, columns = tensor.shape

    def matrix(index: int) -> LazyTensor:
        return LazyTensor(
            (columns, rows), tensor.type, lambda a, b: _transposed_matrix(tensor, index)[a:b].copy()
        )

    return join_rows([matrix(index) for index in range(tensor.matrices)], (*stack, columns, rows))
