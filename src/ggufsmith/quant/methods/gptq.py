"""GPTQ: round a matrix's columns in turn, and move each one's error onto those that remain.

Frantar et al., arXiv 2210.17323. quant/cholesky.py fits it to GGUF's blocks.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ggufsmith.formats.plan import Plan
from ggufsmith.quant.method import Method, Reads, Tile
from ggufsmith.runtime.needs import Estimator, Needs

if TYPE_CHECKING:
    from ggufsmith.quant.cholesky import Cholesky


def input_factor(tile: Tile) -> Cholesky:
    from ggufsmith.quant.cholesky import Cholesky, nesting

    statistics, runs = tile.measured, nesting(tile.type)
    if statistics.memo.get("nesting") != runs:  # one factor at a time, since each is as large as its Hessian
        statistics.memo.pop("factor", None)
        statistics.memo.update(
            nesting=runs, factor=Cholesky(statistics.backend.algebra, statistics.hessian, runs)
        )
    factor: Cholesky = statistics.memo["factor"]
    return factor


def gptq(tile: Tile) -> None:
    if tile.rounded is None:
        blocks = input_factor(tile).round(tile.weights, tile.type, tile.correction)
        tile.finish(blocks, tile.peak)


def _needs(estimator: Estimator, plan: Plan, tokens: int) -> Needs:
    moving = sum(x.weights * x.columns / 2 for x in estimator.matrices.values())
    factoring = sum(x.matrices * x.columns**3 / 3 for x in estimator.inputs)
    return estimator.encoding(plan) + estimator.algebra(2 * (moving + factoring))


GPTQ = Method(gptq, Reads.HESSIANS, _needs)
