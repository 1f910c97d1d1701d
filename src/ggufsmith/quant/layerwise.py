"""Rounds the matrices that share an input, by their Hessian. pipeline/layer_loop.py calls this."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.hadamard import Hadamard
from ggufsmith.arch.hadamard_transform import HadamardTransform
from ggufsmith.cache.snapshot import Table
from ggufsmith.calibrate.assignments import ALL_COLUMNS
from ggufsmith.calibrate.calibration import InputGroup, UpstreamError
from ggufsmith.calibrate.hessian import Hessian, overflow, rotate_hessian
from ggufsmith.formats.gguf_writer import WriteRows
from ggufsmith.formats.plan import Plan
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.devices import Download
from ggufsmith.quant.methods.gptq import BlockGeometry, HessianFactor, factorize, gptq, try_factorizing
from ggufsmith.quant.methods.two_sided import HeadFactor, two_sided
from ggufsmith.quant.methods.upstream import upstream_correction
from ggufsmith.quant.rotation import hadamard_for
from ggufsmith.runtime.model import Model

_ROWS_TOGETHER = 32

_Factorize = Callable[[Hessian, BlockGeometry, Algebra], HessianFactor]


class _Checks(NamedTuple):
    """What the device has yet to say about a slice of a stack."""

    largest_diagonal: Download  # of its Hessians, which is not finite if they have overflowed
    are_definite: list[Download]  # [matrices], for each block of columns


class _Tile(NamedTuple):
    """The same `rows` of some `matrices` of a tensor, while their blocks come to the host."""

    name: str
    matrices: slice
    rows: slice
    blocks: Download  # [matrices, rows, row_bytes]
    bytes: int
    checks: _Checks


class GroupQuantizer:
    """Rounds a model's matrices to the plan's types, and gives their rows to `write`.

    It leaves out the tensors that are `rounded`, and adds its own to them. Calibration has that many
    `tokens`. It notes in `experts_seen`, for each stack that it has rounded, which experts met a token.
    """

    def __init__(
        self, model: Model, plan: Plan, write: WriteRows, rounded: set[str], tokens: int, experts_seen: Table
    ) -> None:
        self.model = model
        self._plan = plan
        self._write_rows = write
        self._tokens = tokens
        self._experts_seen = experts_seen
        self._rounded = rounded

    def _geometry(self, name: str) -> BlockGeometry:
        return BlockGeometry.of(self._plan.tensors[name].type)

    def _factor_key(self, name: str) -> tuple[bool, BlockGeometry]:
        """Tensors of a group share a factor if they agree in this. Plain ones sort before rotated ones."""
        return self._plan.rotates(name), self._geometry(name)

    def _transform(self, name: str, columns: slice = ALL_COLUMNS) -> HadamardTransform[Tensor]:
        """The rotation of a range of a rotated tensor's columns."""
        assert self._plan.rotation
        whole = hadamard_for(self._plan.rotation.block_size, self._plan.tensors[name].columns)
        return self.model.transform(Hadamard(whole.block_size, whole.signs[columns]))

    def _rotated(self, name: str, rows: Tensor) -> Tensor:
        """Rows [matrices, rows, columns] in the basis in which that tensor is stored."""
        return self._transform(name)(rows.flatten(0, 1)).view(rows.shape)

    def _is_to_be_rounded(self, name: str) -> bool:
        type = self._plan.tensors[name].type
        changes_type = type != self.model.source.tensors[name].type
        return type.quantized and changes_type and name not in self._rounded

    def quantize(self, group: InputGroup) -> None:
        """Rounds the group's tensors that get a quantized type, and that no earlier run has rounded.

        The device is given all of that work at once, in the hope that every factorization succeeds. If one
        does not, or if the CPU disputes a block, what is not yet written is rounded again with more care.
        """
        names = sorted(filter(self._is_to_be_rounded, group.names), key=self._factor_key)
        if not names:
            return
        self.model.check_tensors(names, self._plan.tensors)
        written: set[tuple[str, int, int]] = set()  # each tile's name, first matrix and first row
        factor_of: _Factorize = try_factorizing
        while not self._write_all(self._round(group, names, factor_of), written):
            factor_of = self._careful_factorization(names[0])
        self._rounded.update(names)
        if group.of_experts:
            self._experts_seen.update(dict.fromkeys(names, group.met_tokens))

    @staticmethod
    def _careful_factorization(name: str) -> _Factorize:
        def factor_of(hessian: Hessian, geometry: BlockGeometry, algebra: Algebra) -> HessianFactor:
            if not hessian.diagonal.whole.isfinite().all():
                raise overflow(name)
            return factorize(hessian, geometry, algebra)

        return factor_of

    def _round(self, group: InputGroup, names: list[str], factor_of: _Factorize) -> Iterator[_Tile]:
        """Gives the device the work for each tile in turn, and does not wait for it."""
        algebra = self.model.ops.algebra
        tensors = self.model.source.tensors
        column_blocks = group.column_blocks(self.model)
        for matrices in group.slices(self.model, [tensors[name] for name in names], self._tokens):
            hessians = [group.hessian(matrices, columns) for columns in column_blocks]
            upstream_error = group.upstream_error(matrices)
            largest_diagonal = algebra.download(
                torch.cat([each.diagonal.whole for each in hessians], 1).amax()
            )
            are_rotated = False
            for (rotates, geometry), sharing in groupby(names, self._factor_key):
                if rotates and not are_rotated:
                    are_rotated = True
                    hessians = [
                        rotate_hessian(algebra, hessian, self._transform(names[-1], columns))
                        for hessian, columns in zip(hessians, column_blocks, strict=True)
                    ]
                factors = [factor_of(hessian, geometry, algebra) for hessian in hessians]
                checks = _Checks(largest_diagonal, [factor.is_definite for factor in factors])
                for name in sharing:
                    for rows in self._row_ranges(group, name):
                        blocks = self._round_tile(group, name, matrices, rows, factors, upstream_error)
                        yield _Tile(name, matrices, rows, algebra.download(blocks), blocks.nbytes, checks)
                del factors  # before the next are made, since they are as large as the Hessians
            del hessians, upstream_error

    def _row_ranges(self, group: InputGroup, name: str) -> Iterator[slice]:
        """Ranges of a matrix's rows that fit in memory. Under two-sided feedback, each has whole heads."""
        tensor = self.model.source.tensors[name]
        height = tensor.rows // tensor.matrices
        together = group.score_hessians[name].shape[1] if name in group.score_hessians else _ROWS_TOGETHER
        step = max(1, self.model.memory.tile_weights // tensor.columns // together) * together
        for start in range(0, height, step):
            yield slice(start, min(start + step, height))

    def _round_tile(
        self,
        group: InputGroup,
        name: str,
        matrices: slice,
        rows: slice,
        factors: list[HessianFactor],
        upstream_error: UpstreamError | None,
    ) -> Tensor:
        """The blocks [matrices, rows, row_bytes]. Each of the `factors` is for the next range of columns."""
        ops = self.model.ops
        type = self._plan.tensors[name].type
        weight = self.model.stack_weights(name, matrices, rows)
        correction = None
        if upstream_error:
            correction = upstream_correction(weight, rows, upstream_error, ops.algebra)
        if self._plan.rotates(name):
            weight = self._rotated(name, weight)
            if correction is not None:
                correction = self._rotated(name, ops.algebra.gather(correction.mT)).mT
        head_factor = None
        if name in group.score_hessians:
            hessians = group.score_hessians[name]
            head_dim = hessians.shape[1]
            head_factor = HeadFactor(ops.algebra, hessians[rows.start // head_dim : rows.stop // head_dim])

        parts = weight.split_with_sizes([factor.order.shape[1] for factor in factors], 2)
        rounded = []
        for part, factor in zip(parts, factors, strict=True):
            if head_factor:
                rounded.append(two_sided(part, factor, head_factor, type, ops, correction).rows)
            else:
                rounded.append(gptq(part, factor, type, ops.algebra, correction).rows)
        return rounded[0] if len(rounded) == 1 else torch.cat(rounded, 2)

    def _write_all(self, tiles: Iterable[_Tile], written: set[tuple[str, int, int]]) -> bool:
        """Writes the tiles, with as few waits for the device as memory allows. False if any is unsound."""
        pending: list[_Tile] = []
        for tile in tiles:
            pending.append(tile)
            if tile.blocks.is_ready or sum(each.bytes for each in pending) > self.model.memory.pending_blocks:
                if not self._write(pending, written):
                    return False
                pending = []
        return self._write(pending, written)

    def _write(self, tiles: list[_Tile], written: set[tuple[str, int, int]]) -> bool:
        """Writes the tiles that are not `written` yet, unless any of them is unsound."""
        is_finite = all(np.isfinite(tile.checks.largest_diagonal.array()) for tile in tiles)
        is_factored = is_finite and all(
            each.array().all() for tile in tiles for each in tile.checks.are_definite
        )
        if not is_factored:
            self.model.ops.algebra.forget_blocks()
            return False
        if not self.model.ops.algebra.confirm_blocks():
            return False
        for tile in tiles:
            key = tile.name, tile.matrices.start, tile.rows.start
            if key in written:
                continue
            written.add(key)
            tensor = self.model.source.tensors[tile.name]
            height = tensor.rows // tensor.matrices
            for matrix, blocks in enumerate(tile.blocks.array(), tile.matrices.start):
                self._write_rows(tile.name, matrix * height + tile.rows.start, blocks)
        return True
