"""Rounds the matrices that share an input, by their Hessian. pipeline/layer_loop.py calls this."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, product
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
from ggufsmith.formats.blocks import NVFP4, BlockType
from ggufsmith.formats.gguf_writer import WriteRows
from ggufsmith.formats.plan import Plan, is_rounded
from ggufsmith.kernels.algebra import Algebra
from ggufsmith.kernels.devices import Download
from ggufsmith.quant.methods.gptq import BlockGeometry, HessianFactor, factorize, gptq, try_factorizing
from ggufsmith.quant.methods.two_sided import HeadFactor, two_sided
from ggufsmith.quant.methods.upstream import upstream_correction
from ggufsmith.quant.rotation import hadamard_for
from ggufsmith.quant.tensor_scales import measure_scales, scale_name, scale_rows
from ggufsmith.runtime.model import Model

_ROWS_TOGETHER = 32

_Factorize = Callable[[Hessian, BlockGeometry, Algebra], HessianFactor]


class _Checks(NamedTuple):
    """What the device has yet to say about a slice of a stack."""

    largest_diagonal: Download  # of its Hessians, which is not finite if they have overflowed
    are_definite: list[Download]  # [matrices], for each block of columns


class Recipient(NamedTuple):
    """A file with the types of a `plan`, whose rows go to `write`. It has the `rounded` tensors already."""

    plan: Plan
    write: WriteRows
    rounded: set[str]


class _Variant(NamedTuple):
    """A tensor in one type and one basis. It is rounded once, however many files have it."""

    name: str
    type: BlockType
    rotation_block: int  # columns, or 0 for the plain basis

    @property
    def factor_key(self) -> tuple[int, BlockGeometry]:
        """Variants of a group share a factor if they agree in this. Plain ones sort before rotated ones."""
        return self.rotation_block, BlockGeometry.of(self.type)


_Wanted = Mapping[_Variant, list[Recipient]]


class _Tile(NamedTuple):
    """The same `rows` of some `matrices` of a variant, while their blocks come to the host."""

    variant: _Variant
    matrices: slice
    rows: slice
    blocks: Download  # [matrices, rows, row_bytes]
    bytes: int
    checks: _Checks


_Written = set[tuple[_Variant, int, int]]  # each tile's variant, first matrix and first row


class GroupQuantizer:
    """Rounds a model's matrices for its `recipients`, which share Hessians, factors and equal tensors.

    Calibration has that many `tokens`. It notes in `experts_seen`, for each stack that it has rounded, which
    experts met a token.
    """

    def __init__(
        self, model: Model, recipients: Sequence[Recipient], tokens: int, experts_seen: Table
    ) -> None:
        self.model = model
        self._recipients = recipients
        self._tokens = tokens
        self._experts_seen = experts_seen
        self._scales: dict[_Variant, Tensor] = {}  # [matrices, 1, 1], for the group at hand

    def _transform(self, variant: _Variant, columns: slice = ALL_COLUMNS) -> HadamardTransform[Tensor]:
        """The rotation of a range of a rotated tensor's columns."""
        whole = hadamard_for(variant.rotation_block, self.model.source.tensors[variant.name].columns)
        return self.model.transform(Hadamard(whole.block_size, whole.signs[columns]))

    def _rotated(self, variant: _Variant, rows: Tensor) -> Tensor:
        """Rows [matrices, rows, columns] in the basis of that variant."""
        return self._transform(variant)(rows.flatten(0, 1)).view(rows.shape)

    def _wanted(self, group: InputGroup) -> _Wanted:
        """The variants of the group's tensors that get a quantized type, and that some recipient lacks."""
        wanted: dict[_Variant, list[Recipient]] = defaultdict(list)
        for name, recipient in product(group.names, self._recipients):
            plan = recipient.plan
            if is_rounded(self.model.source, plan, name) and name not in recipient.rounded:
                rotation_block = plan.rotation.block_size if plan.rotation and plan.rotates(name) else 0
                wanted[_Variant(name, plan.tensors[name].type, rotation_block)].append(recipient)
        return {variant: wanted[variant] for variant in sorted(wanted, key=lambda each: each.factor_key)}

    def _write_scales(self, variant: _Variant, recipients: list[Recipient]) -> Tensor:
        """Gives an NVFP4 tensor's scales to the recipients that lack them, and to the device."""
        scales = measure_scales(self.model.source.tensors[variant.name])
        for recipient in recipients:
            if scale_name(variant.name) not in recipient.rounded:
                recipient.write(*scale_rows(variant.name, scales))
        return self.model.ops.algebra.from_numpy(scales[:, None, None])

    def quantize(self, group: InputGroup) -> None:
        """Rounds what the recipients lack of the group's tensors.

        The device is given all of that work at once, in the hope that every factorization succeeds. If one
        does not, or if the CPU disputes a block, what is not yet written is rounded again with more care.
        """
        wanted = self._wanted(group)
        if not wanted:
            return
        names = list(dict.fromkeys(variant.name for variant in wanted))
        for recipient in self._recipients:
            self.model.check_tensors(names, recipient.plan.tensors)
        self._scales = {each: self._write_scales(each, wanted[each]) for each in wanted if each.type == NVFP4}
        written: _Written = set()
        factor_of: _Factorize = try_factorizing
        while not self._write_all(self._round(group, list(wanted), factor_of), wanted, written):
            factor_of = self._careful_factorization(names[0])
        for recipient in self._recipients:
            recipient.rounded.update(names)
        if group.of_experts:
            self._experts_seen.update(dict.fromkeys(names, group.met_tokens))

    @staticmethod
    def _careful_factorization(name: str) -> _Factorize:
        def factor_of(hessian: Hessian, geometry: BlockGeometry, algebra: Algebra) -> HessianFactor:
            if not hessian.diagonal.whole.isfinite().all():
                raise overflow(name)
            return factorize(hessian, geometry, algebra)

        return factor_of

    def _round(self, group: InputGroup, variants: list[_Variant], factor_of: _Factorize) -> Iterator[_Tile]:
        """Gives the device the work for each tile in turn, and does not wait for it."""
        algebra = self.model.ops.algebra
        tensors = self.model.source.tensors
        column_blocks = group.column_blocks(self.model)
        for matrices in group.slices(self.model, [tensors[each.name] for each in variants], self._tokens):
            hessians = [group.hessian(matrices, columns) for columns in column_blocks]
            upstream_error = group.upstream_error(matrices)
            largest_diagonal = algebra.download(
                torch.cat([each.diagonal.whole for each in hessians], 1).amax()
            )
            are_rotated = False
            for (rotation_block, geometry), sharing in groupby(variants, lambda each: each.factor_key):
                if rotation_block and not are_rotated:
                    are_rotated = True
                    hessians = [
                        rotate_hessian(algebra, hessian, self._transform(variants[-1], columns))
                        for hessian, columns in zip(hessians, column_blocks, strict=True)
                    ]
                factors = [factor_of(hessian, geometry, algebra) for hessian in hessians]
                checks = _Checks(largest_diagonal, [factor.is_definite for factor in factors])
                for variant in sharing:
                    for rows in self._row_ranges(group, variant.name):
                        blocks = self._round_tile(group, variant, matrices, rows, factors, upstream_error)
                        yield _Tile(variant, matrices, rows, algebra.download(blocks), blocks.nbytes, checks)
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
        variant: _Variant,
        matrices: slice,
        rows: slice,
        factors: list[HessianFactor],
        upstream_error: UpstreamError | None,
    ) -> Tensor:
        """The blocks [matrices, rows, row_bytes]. Each of the `factors` is for the next range of columns."""
        ops = self.model.ops
        name = variant.name
        type = variant.type
        weight = self.model.stack_weights(name, matrices, rows)
        correction = None
        if upstream_error:
            correction = upstream_correction(weight, rows, upstream_error, ops.algebra)
        if variant.rotation_block:
            weight = self._rotated(variant, weight)
            if correction is not None:
                correction = self._rotated(variant, ops.algebra.gather(correction.mT)).mT
        if variant in self._scales:
            scales = self._scales[variant][matrices]
            weight = weight / scales
            if correction is not None:
                correction = correction / scales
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

    def _write_all(self, tiles: Iterable[_Tile], wanted: _Wanted, written: _Written) -> bool:
        """Writes the tiles, with as few waits for the device as memory allows. False if any is unsound."""
        pending: list[_Tile] = []
        for tile in tiles:
            pending.append(tile)
            if tile.blocks.is_ready or sum(each.bytes for each in pending) > self.model.memory.pending_blocks:
                if not self._write(pending, wanted, written):
                    return False
                pending = []
        return self._write(pending, wanted, written)

    def _write(self, tiles: list[_Tile], wanted: _Wanted, written: _Written) -> bool:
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
            key = tile.variant, tile.matrices.start, tile.rows.start
            if key in written:
                continue
            written.add(key)
            name = tile.variant.name
            tensor = self.model.source.tensors[name]
            height = tensor.rows // tensor.matrices
            for matrix, blocks in enumerate(tile.blocks.array(), tile.matrices.start):
                for recipient in wanted[tile.variant]:
                    recipient.write(name, matrix * height + tile.rows.start, blocks)
        return True
