"""Cases of the small operations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ggufsmith.formats.blocks import F32
from ggufsmith.kernels.ops import Route
from ggufsmith.kernels.suite.case import Case, Inputs, Run


def small_ops(rows: int, columns: int) -> list[Case]:
    """RoPE takes the even width at or below `columns`, and the diagonal at most 150."""
    even = max(2, columns // 2 * 2)

    def squares(given: Inputs) -> Run:
        x, offsets = given.normal(rows, columns), given.put(torch.tensor([0, rows // 3, rows // 3, rows]))
        routes = Route(offsets), Route(offsets, given.picks(rows, rows))
        sums = given.normal(3, columns)

        def run() -> Tensor:
            given.ops.add_squares(sums[1:2], x)
            for route in routes:
                given.ops.add_squares(sums, x, route)
            return sums

        return run

    preparations: dict[str, Callable[[Inputs], Run]] = {
        "rms_norm": lambda g: partial(g.ops.rms_norm, g.normal(rows, columns), g.normal(columns), 0.01),
        "rope": lambda g: partial(g.ops.rope, g.normal(2, rows, 3, even), g.normal(rows, even // 2, 2)),
        "swiglu": lambda g: partial(
            g.ops.swiglu, g.normal(rows, columns, spread=40), g.normal(rows, columns)
        ),
        "softmax": lambda g: partial(g.ops.softmax, g.normal(rows, columns, spread=4)),
        "mix": lambda g: partial(
            g.ops.mix, g.normal(rows, columns), g.picks(rows, rows, 3), g.normal(rows, 3)
        ),
        "cumsum": lambda g: partial(g.ops.cumsum, g.normal(rows, columns)),
        "diagonal": lambda g: partial(g.ops.diagonal, g.normal(rows, min(columns, 150))),
        "add_squares": squares,
    }
    return [Case(op, F32, f"{rows}x{columns}", prepare) for op, prepare in preparations.items()]
