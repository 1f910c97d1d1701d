"""Rotated matrices at `--effort fast`, which has only an imatrix.

An imatrix is a diagonal Hessian. Rotated, it is dense within each block of the rotation, and GPTQ feeds
errors through it. Rounding rotated weights to nearest would lose what the imatrix knows, and is worse than no
rotation.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from ggufsmith.base.arrays import Floats
from ggufsmith.base.progress import progress
from ggufsmith.cache.snapshot import Pace, Table
from ggufsmith.calibrate.calibration import InputGroup
from ggufsmith.calibrate.hessian import Hessian, HessianDiagonal
from ggufsmith.calibrate.host_sums import HostSums
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.roles import Role, model_order
from ggufsmith.kernels.algebra import SPAN, Algebra
from ggufsmith.quant.budget import CostTables
from ggufsmith.quant.grids import find_grids
from ggufsmith.quant.importance import Importance
from ggufsmith.quant.layerwise import GroupQuantizer, Recipient
from ggufsmith.quant.model import QuantizedModel
from ggufsmith.quant.trials import SAMPLED_EXPERTS, SAMPLED_ROWS, Sample, fractions_lost
from ggufsmith.runtime.model import Model

_MOST_ORDINARY = 100  # times the median. An imatrix includes first tokens, which must not set the damping.


def _diagonal(algebra: Algebra, name: str, importance: Floats) -> HessianDiagonal:
    """The Hessians' diagonal for importances [matrices, columns]. It has no false correlations to damp."""
    ordinary = np.minimum(importance, _MOST_ORDINARY * np.median(importance, axis=1, keepdims=True))
    tokens = algebra.zeros(len(importance)) + torch.inf
    is_tied = name == Role.EMBEDDING.tensor()
    whole = algebra.from_numpy(importance.copy())
    return HessianDiagonal(algebra, whole, algebra.from_numpy(ordinary), tokens, is_tied)


class _ImatrixGroup(InputGroup):
    def __init__(self, algebra: Algebra, name: str, importance: Floats, block_size: int) -> None:
        super().__init__([name], len(importance), of_experts=False, score_hessians={})
        self._algebra = algebra
        self._importance = importance
        self._block_width = max(block_size, SPAN)

    def column_blocks(self, model: Model) -> list[slice]:
        width = self._importance.shape[1]
        starts = range(0, width, self._block_width)
        return [slice(start, min(start + self._block_width, width)) for start in starts]

    def hessian(self, matrices: slice, columns: slice) -> Hessian:
        diagonal = _diagonal(self._algebra, self.names[0], self._importance[matrices, columns])
        return Hessian(diagonal.whole.diag_embed(), diagonal)

    @property
    def met_tokens(self) -> NDArray[np.bool_]:
        return np.ones(self.matrices, bool)


def _spread(count: int, among: int) -> NDArray[np.int64]:
    """Up to `count` indices below `among`, at even steps."""
    return np.unique((2 * np.arange(count) + 1) * among // (2 * count))


def imatrix_costs(model: Model, plan: Plan, importance: Importance) -> CostTables:
    """What each matrix that may be rotated loses in its planned type, as a fraction of its outputs."""
    assert plan.rotation
    names = [name for name in importance if plan.rotates(name) and plan.tensors[name].type.quantized]
    plain = HostSums()
    rotated = HostSums()
    grids: dict[str, list[BlockType]] = {}
    for name in sorted(names, key=model_order):
        grids.update(find_grids(model.source, [name]))
        tensor = plan.tensors[name]
        height = tensor.rows // tensor.matrices
        samples = []
        for matrix in _spread(SAMPLED_EXPERTS, tensor.matrices).tolist():
            diagonal = _diagonal(model.ops.algebra, name, importance[name][matrix, None])
            costs = (diagonal.relative + diagonal.damping)[0]
            sample = Sample(name, matrix * height + _spread(SAMPLED_ROWS, height), 1, costs / costs.sum())
            samples += [sample, sample.rotated(model, plan.rotation.block_size)]
        losses = fractions_lost(model, samples, [[tensor.type]] * len(samples))
        for sample, lost in zip(samples, losses, strict=True):
            (rotated if sample.rotation else plain).add(name, model.ops.download(lost))
    return CostTables(
        plain={name: {plan.tensors[name].type: float(plain[name][0])} for name in names},
        rotated={name: {plan.tensors[name].type: float(rotated[name][0])} for name in names},
        grids=grids,
    )


def round_rotated(model: Model, plan: Plan, importance: Importance, quantized: QuantizedModel) -> None:
    """Rounds the rotated matrices that `quantized` lacks. Each of them has an `importance`."""
    assert plan.rotation
    names = [name for name in plan.tensors if plan.rotates(name) and name not in quantized]
    quantizer = GroupQuantizer(model, [Recipient(plan, quantized.write, set())], 0, Table())
    pace = Pace()
    with progress("Quantizing the layers", sum(plan.tensors[name].weights for name in names)) as advance:
        for name in names:
            quantizer.quantize(
                _ImatrixGroup(model.ops.algebra, name, importance[name], plan.rotation.block_size)
            )
            advance(plan.tensors[name].weights)
            if pace.is_due:
                with pace.saving():
                    quantized.commit()
