"""Corrects upstream error: aims a matrix at the original model's outputs, given the inputs that it will meet
in the rounded one.

This is the asymmetric calibration of GPTAQ, arXiv 2504.02692. For the rounded model's inputs X and the
original's X + D, the weights that restore the outputs are W + W D' X / H, where H = X' X. The last matrix of
a sublayer restores the whole residual stream instead: W + Y' X / H, for what the stream lacks, Y. The method
that rounds next divides by H.
"""

from ggufsmith.formats.plan import Plan
from ggufsmith.quant.method import Method, Reads, Tile
from ggufsmith.runtime.needs import Estimator, Needs

_SHARE = 0.5  # of the error. All of it would fit the calibration text too closely.


def correct_upstream(tile: Tile) -> None:
    algebra, drift = tile.measured.backend.algebra, tile.measured.drift
    assert drift, "the effort reads it"
    whole = (
        drift.cross[:, :, tile.rows] if drift.of_outputs else algebra.product(drift.cross.mT, tile.weights.mT)
    )
    tile.correction = whole * _SHARE


def _needs(estimator: Estimator, plan: Plan, tokens: int) -> Needs:
    """The text passes through the original in floats, and through the rounded model about three times."""
    return Needs(0, 2 * estimator.hessians(tokens).memory, 3 * estimator.reference(tokens).seconds)


UPSTREAM = Method(correct_upstream, Reads.DRIFT, _needs)
