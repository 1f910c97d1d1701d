"""Two-sided feedback for queries and keys: a row's error also moves the other rows of its head.

This is YAQA's rounding (Tseng et al., arXiv 2505.22988), under a Hessian of attention's scores as in BoA (Kim
et al., arXiv 2406.13474). The loss is the trace of E H E' G, for the Hessian H of the inputs and G of the
outputs. Rows are taken in steps, and GPTQ rounds each. Other matrices have a G that is nearly diagonal, and
are left to the next method.
"""

import numpy as np

from ggufsmith.quant.method import Method, Reads, Tile
from ggufsmith.quant.methods.gptq import input_factor
from ggufsmith.runtime.needs import Needs


def round_two_sided(tile: Tile) -> None:
    from ggufsmith.quant.heads import HeadFactor

    if (blocks := tile.measured.scores.get(tile.name)) is None:
        return
    algebra, size, columns = tile.measured.backend.algebra, blocks.shape[1], tile.weights.shape[2]
    factor = HeadFactor(algebra, blocks[tile.rows.start // size : tile.rows.stop // size])
    rows = factor.order + size * np.arange(len(factor.order))[:, None]  # [heads, size]
    errors = tile.weights[0][algebra.place(rows)]  # the weights, until their step is rounded
    corrections = None if tile.correction is None else tile.correction[0].T[algebra.place(rows)]
    result = np.empty((1, rows.size, columns // tile.type.size, tile.type.bytes), np.uint8)
    for step in factor.steps:
        aims, correction = (errors[:, step] + factor.push(step, errors)).view(1, -1, columns), None
        if corrections is not None:
            correction = (corrections[:, step] + factor.push(step, corrections)).reshape(1, -1, columns).mT
        result[:, rows[:, step].ravel()] = rounded = input_factor(tile).round(aims, tile.type, correction)
        errors[:, step] -= tile.decoded(rounded, tile.type).view(len(rows), -1, columns)
    tile.finish(result, tile.peak)


TWO_SIDED = Method(round_two_sided, Reads.HESSIANS, lambda *_: Needs())
