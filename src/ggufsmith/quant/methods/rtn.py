"""Round to nearest (RTN): each weight on its own, under the block scales that leave the least error. A
column's errors count by its importance, as llama-quantize weighs them with an imatrix."""

import numpy as np

from ggufsmith.formats.plan import Plan
from ggufsmith.quant.method import Method, Reads, Tile
from ggufsmith.runtime.needs import Estimator, Needs


def round_to_nearest(tile: Tile) -> None:
    importance = [None] * len(tile.stored) if tile.importance is None else tile.importance
    results = [
        tile.encoder.transcode(rows, tile.stored_type, tile.type, columns)
        for rows, columns in zip(tile.stored, importance, strict=True)
    ]
    tile.finish(np.stack([rows for rows, _ in results]), float(np.max([peak for _, peak in results])))


def _needs(estimator: Estimator, plan: Plan, tokens: int) -> Needs:
    return estimator.encoding(plan)


RTN = Method(round_to_nearest, Reads.IMATRIX, _needs)
