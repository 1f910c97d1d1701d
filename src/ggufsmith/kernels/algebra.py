"""The linear algebra of Hessians and GPTQ, in torch. cpu_algebra.py and gpu/algebra.py override parts of it.

Tensors are float32 stacks, [matrices, ...]. No matrix of a stack changes another's result, and a whole stack
takes as many launches as one matrix.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.base.arrays import Floats
from ggufsmith.formats.blocks import F32, BlockType
from ggufsmith.kernels import _core
from ggufsmith.kernels.codec import decode, instruction_set, transcode, writable
from ggufsmith.kernels.devices import Device, Download

SPAN = 256  # the most columns that are rounded in one call
_BAND = 2048  # rows of a product that are computed at a time
_HALF_NORM = 2**7  # of a column in FP16, so that the product of two columns stays far below 65,504

# Rows offsets[m] to offsets[m + 1] belong to matrix m of a stack.
Offsets = Sequence[int]

Item = TypeVar("Item")
Result = TypeVar("Result")


class Trial(NamedTuple):
    """Weights [rows, columns] to round to nearest in each of the `types`, by an importance [columns]."""

    weights: Tensor
    importance: Tensor
    types: Sequence[BlockType]


class Algebra:
    """Blocks are encoded on the CPU, with that many `threads`."""

    def __init__(self, device: Device, threads: int) -> None:
        self._device = device
        self._core = _core.Core(instruction_set(), threads)
        self._on_device = device.to_device(torch.zeros(1))
        # A new thread takes over torch's number of threads when it first asks for that.
        self._pool = ThreadPoolExecutor(threads, initializer=torch.get_num_threads)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """The function's result for each item. A CPU takes the items side by side."""
        return [function(item) for item in items]

    def by_rows(self, function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
        """The results of a function that takes each row by itself: each index of the first dimension.

        A CPU gives it a few rows at a time, on every thread. Those do not depend on the number of threads.
        """
        return function(*tensors)

    def _map_on_threads(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        in_inference_mode = torch.is_inference_mode_enabled()

        def call(item: Item) -> Result:
            with torch.inference_mode(in_inference_mode), torch.no_grad():
                return function(item)

        return [*self._pool.map(call, items)]

    def from_numpy(self, x: NDArray[Any]) -> Tensor:
        """An array as a tensor on the device."""
        return self._device.to_device(torch.from_numpy(x))

    def download(self, x: Tensor) -> Download:
        return self._device.download(x)

    def zeros(self, *shape: int) -> Tensor:
        return self._on_device.new_zeros(shape)

    def arange(self, count: int) -> Tensor:
        """The integers from 0 up to the count, on the device."""
        return self._on_device.new_ones(count, dtype=torch.int64).cumsum(0) - 1

    def sums(self, x: Tensor) -> Tensor:
        """The sums along the last dimension, which is kept."""
        return x.sum(-1, keepdim=True)

    def subtract(self, x: Tensor, y: Tensor) -> None:
        """x -= y"""
        x -= y

    def gather(
        self, x: Tensor, rows: Tensor | None = None, columns: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """A copy of each matrix's rows and columns at its own indices [matrices, count], or of all of them.

        x may be a transposed view. The copy goes into `out`, or into a new contiguous tensor.
        """
        if rows is not None:
            x = x.gather(1, rows[:, :, None].expand(-1, -1, x.shape[2]))
        if columns is not None:
            x = x.gather(2, columns[:, None, :].expand(-1, x.shape[1], -1))
        if out is not None:
            return out.copy_(x)
        is_a_copy = rows is not None or columns is not None
        return x.contiguous() if is_a_copy else x.clone(memory_format=torch.contiguous_format)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """a' b"""
        c = self.zeros(len(a), a.shape[2], b.shape[2])
        self.add_products(c, a, b)
        return c

    def add_products(
        self, c: Tensor, a: Tensor, b: Tensor, factor: float = 1, upper: bool = False, rough: bool = False
    ) -> None:
        """c += factor * a' b. With `upper`, only c's upper triangle need be right afterwards.

        With `rough`, a backend may round a and b to BF16.
        """
        if not (a.numel() and c.numel()):
            return
        for start in range(0, c.shape[1], _BAND):
            rows = slice(start, start + _BAND)
            columns = slice(start if upper else 0, None)
            c[:, rows, columns].add_(a[:, :, rows].mT @ b[:, :, columns], alpha=factor)

    def _padded(self, x: Tensor, offsets: Offsets) -> tuple[Tensor, Tensor]:
        """x's rows as [matrices, most rows, columns], padded with zeros, and each row's index there."""
        counts = np.diff(offsets)
        height = self._device.padded_length(int(counts.max()))
        shifts = np.arange(len(counts)) * height - offsets[:-1]
        indices = self.from_numpy(np.arange(len(x)) + shifts.repeat(counts))
        padded = x.new_zeros((len(counts), height, x.shape[1]))
        self._device.scatter_rows(padded.view(-1, x.shape[1]), indices, x)
        return padded, indices

    def _stacked(self, x: Tensor, offsets: Offsets) -> Tensor:
        return x[None] if len(offsets) == 2 else self._padded(x, offsets)[0]

    def add_grouped(self, c: Tensor, a: Tensor, b: Tensor, offsets: Offsets, upper: bool = False) -> None:
        """c += a' b for a and b of [rows, columns], where each matrix of c takes its own rows."""
        left = self._stacked(a, offsets)
        right = left if b is a else self._stacked(b, offsets)
        self.add_products(c, left, right, upper=upper)

    def add_moments(self, c: Tensor, x: Tensor, offsets: Offsets) -> None:
        """Adds the upper triangle of x' x, where x may be rounded as far as a damped Hessian allows.

        A GPU multiplies on its tensor cores. Each column is scaled to a fixed norm first, so FP16 holds every
        product, with an error of at most 2^-10 of the two columns' norms.
        """
        if self._device.half != torch.float16 or not len(x):
            self.add_grouped(c, x, x, offsets, upper=True)
            return
        stacked = self._stacked(x, offsets)
        scales = torch.linalg.vector_norm(stacked, dim=1, keepdim=True).clamp(min=1e-20) / _HALF_NORM
        halves = (stacked / scales).half()
        for start in range(0, c.shape[1], _BAND):
            rows = slice(start, start + _BAND)
            products = halves[:, :, rows].mT @ halves[:, :, start:]
            c[:, rows, start:].addcmul_(products * scales[:, :, rows].mT, scales[:, :, start:])

    def add_weighted_squares(self, c: Tensor, x: Tensor, weights: Tensor, offsets: Offsets) -> None:
        """Adds the squares of x [rows, columns], times weights [rows], to each one's row of c."""
        self.add_grouped(c[:, None], weights[:, None], x.square(), offsets)

    def add_grouped_product(self, c: Tensor, x: Tensor, matrices: Tensor, offsets: Offsets) -> None:
        """c += each row of x [rows, inputs] times its own of matrices [matrices, inputs, outputs]."""
        if len(matrices) == 1:
            c += x @ matrices[0]
            return
        padded, indices = self._padded(x, offsets)
        c += (padded @ matrices).flatten(0, 1).index_select(0, indices)

    def factor_blocks(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The Cholesky factors of h [matrices, size, size], of which only the upper triangles are read.

        Gives the upper triangular R whose R' R is h, the inverse of R', and whether each matrix has such an
        R.
        """
        if self._device.name == "mps":  # whose Cholesky factorization cannot report a failure
            r, lower, is_definite = map(self._device.to_device, self._factor_on_host(h.cpu()))
            return r, lower, is_definite
        r, faults = torch.linalg.cholesky_ex(h.triu() + h.triu(1).mT, upper=True)
        identity = h.new_ones(h.shape[:2]).diag_embed()
        lower = torch.linalg.solve_triangular(r.mT, identity, upper=False).contiguous()
        return r, lower, (faults == 0) & lower.isfinite().flatten(1).all(1)

    def _factor_on_host(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        r = h.clone(memory_format=torch.contiguous_format)
        lower = torch.empty(h.shape)
        blocks = zip(r.numpy(), lower.numpy(), strict=True)
        is_definite = self.map(lambda pair: self._core.factor_block(*pair), blocks)
        return r, lower, torch.tensor(is_definite)

    def round_trials(self, trials: Sequence[Trial]) -> list[Tensor]:
        """Each trial's weights as they are after rounding: [types, rows, columns]."""
        inputs = [(self.download(trial.weights), self.download(trial.importance)) for trial in trials]
        results = [np.empty((len(trial.types), *trial.weights.shape), np.float32) for trial in trials]
        tasks = [
            (weights.array(), importance.array(), type, out)
            for trial, (weights, importance), result in zip(trials, inputs, results, strict=True)
            for type, out in zip(trial.types, result, strict=True)
        ]

        def round_trip(task: tuple[Floats, Floats, BlockType, Floats]) -> None:
            weights, importance, type, out = task
            blocks, _ = transcode(weights.view(np.uint8), F32, type, importance)
            out[:] = decode(blocks, type)

        self._map_on_threads(round_trip, tasks)
        return [self.from_numpy(result) for result in results]

    def round_span(self, type: BlockType, values: Tensor, *tables: Tensor, check: bool = False) -> Tensor:
        """Rounds values [matrices, columns, rows] in place, and gives the blocks [matrices, rows, row_bytes].

        The tables are those of encoders/feedback.h. With `check`, `confirm_blocks` judges a sample of them.
        """
        downloads = [self.download(x) for x in (values, *tables)]
        on_host, *tables_on_host = (download.result() for download in downloads)
        blocks = self._round_on_host(type, on_host, *tables_on_host)
        values.copy_(self._device.to_device(on_host))
        return self._device.to_device(blocks)

    def confirm_blocks(self) -> bool:
        """Whether the blocks that were rounded since the last call are right. If not, round them again."""
        return True

    def forget_blocks(self) -> None:
        """Drops the samples of blocks that will not be used."""

    def _round_on_host(self, type: BlockType, values: Tensor, *tables: Tensor) -> Tensor:
        matrices, columns, rows = values.shape
        blocks = torch.empty((matrices, rows, type.row_bytes(columns)), dtype=torch.uint8)
        for arrays in zip(*(x.numpy() for x in (values, *tables, blocks)), strict=True):
            self._core.round_span(writable(type), *arrays)
        return blocks
