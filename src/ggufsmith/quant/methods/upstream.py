"""Corrects upstream error: a matrix is fitted to the original's outputs, from its inputs in the rounded
model.

This is the asymmetric calibration of GPTAQ, arXiv 2504.02692. For the rounded model's inputs X and the
original's X + D, the weights that restore the outputs are W + W D' X / H, where H = X' X. The last matrix of
a sublayer restores the whole residual stream instead: W + Y' X / H, for what the stream lacks, Y.
"""

from torch import Tensor

from ggufsmith.calibrate.calibration import UpstreamError
from ggufsmith.kernels.algebra import Algebra

_STRENGTH = 0.5  # Correcting all of the error would fit the calibration text too closely.


def upstream_correction(weight: Tensor, rows: slice, error: UpstreamError, algebra: Algebra) -> Tensor:
    """The correction [matrices, columns, rows] for weight [matrices, rows, columns], which `gptq` divides by
    H.

    The weight is those `rows` of its matrices.
    """
    whole = error.cross[:, :, rows] if error.of_outputs else algebra.product(error.cross.mT, weight.mT)
    return whole * _STRENGTH
