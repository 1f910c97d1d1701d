"""Rounds the matrices that share an input, by their Hessian. pipeline/layer_loop.py calls this."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from ggufsmith.cache.snapshot import Table
from ggufsmith.calibrate.calibration import InputGroup, UpstreamError
from ggufsmith.formats.blocks import refuse_clipping
from ggufsmith.formats.plan import Plan
from ggufsmith.quant.methods.gptq import BlockGeometry, HessianFactor, factorize, gptq
from ggufsmith.quant.methods.two_sided import HeadFactor, two_sided
from ggufsmith.quant.methods.upstream import upstream_correction
from ggufsmith.quant.model import QuantizedModel
from ggufsmith.quant.tensor import QuantizedTensor
from ggufsmith.runtime.model import Model

_ROWS_TOGETHER = 32


class GroupQuantizer:
    """Rounds a model's matrices to the plan's types, into `quantized`. Calibration has that many `tokens`.

    `experts_seen` says, for each stack that it has rounded, which experts met a token.
    """

    def __init__(self, model: Model, plan: Plan, quantized: QuantizedModel, tokens: int) -> None:
        self._model = model
        self._plan = plan
        self._quantized = quantized
        self._tokens = tokens
        self.experts_seen = Table()

    def _geometry(self, name: str) -> BlockGeometry:
        return BlockGeometry.of(self._plan.tensors[name].type)

    def _is_to_be_rounded(self, name: str) -> bool:
        type = self._plan.tensors[name].type
        return (
            type.quantized and type != self._model.source.tensors[name].type and name not in self._quantized
        )

    def quantize(self, group: InputGroup) -> None:
        """Rounds the group's tensors that get a quantized type, and that no earlier run has rounded."""
        names = sorted(filter(self._is_to_be_rounded, group.names), key=self._geometry)
        if not names:
            return
        tensors = self._model.source.tensors
        slices = group.slices(self._model, [tensors[name] for name in names], self._tokens)
        seen = np.concatenate([self._quantize_slice(group, names, matrices) for matrices in slices])
        if group.of_experts:
            self.experts_seen.update(dict.fromkeys(names, seen))

    def _quantize_slice(self, group: InputGroup, names: list[str], matrices: slice) -> np.ndarray:
        """Rounds those matrices of each stack, and gives whether each met a token."""
        hessian = group.hessian(matrices)
        upstream_error = group.upstream_error(matrices)
        for geometry, sharing in groupby(names, self._geometry):
            factor = factorize(hessian, geometry, self._model.ops.algebra)
            for name in sharing:
                for rows in self._tiles(group, name):
                    self._quantize_tile(group, name, matrices, rows, factor, upstream_error)
            del factor  # before the next is made, since each is as large as the Hessian
        return np.asarray(hessian.diagonal.tokens > 0)

    def _tiles(self, group: InputGroup, name: str) -> Iterator[slice]:
        """Ranges of a matrix's rows that fit in memory. Under two-sided feedback, each has whole heads."""
        tensor = self._model.source.tensors[name]
        height = tensor.rows // tensor.matrices
        together = group.score_hessians[name].shape[1] if name in group.score_hessians else _ROWS_TOGETHER
        step = max(1, self._model.memory.tile_weights // tensor.columns // together) * together
        for start in range(0, height, step):
            yield slice(start, min(start + step, height))

    def _quantize_tile(
        self,
        group: InputGroup,
        name: str,
        matrices: slice,
        rows: slice,
        factor: HessianFactor,
        upstream_error: UpstreamError | None,
    ) -> None:
        ops = self._model.ops
        tensor = self._model.source.tensors[name]
        type = self._plan.tensors[name].type
        height = tensor.rows // tensor.matrices
        first_rows = [matrix * height + rows.start for matrix in range(matrices.start, matrices.stop)]
        stored = np.stack([tensor.read(first, first + rows.stop - rows.start) for first in first_rows])
        weight = QuantizedTensor(tensor.type, stored).dequantize(ops)
        lowest, highest = weight.aminmax()
        refuse_clipping(name, type, float(highest.maximum(-lowest)))

        correction = (
            upstream_correction(weight, rows, upstream_error, ops.algebra) if upstream_error else None
        )
        if name in group.score_hessians:
            hessians = group.score_hessians[name]
            head_dim = hessians.shape[1]
            head_factor = HeadFactor(ops.algebra, hessians[rows.start // head_dim : rows.stop // head_dim])
            rounded = two_sided(weight, factor, head_factor, type, ops, correction)
        else:
            rounded = gptq(weight, factor, type, ops.algebra, correction)

        for first, matrix in zip(first_rows, rounded.rows, strict=True):
            self._quantized.write(name, first, matrix)
