"""Cases of the small operations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ggufsmith.formats.blocks import F32
from ggufsmith.kernels.operands import Activation, Recurrence, Route
from ggufsmith.kernels.suite.case import Case, CaseInputs, Run


def small_ops(rows: int, columns: int) -> list[Case]:
    """A case of each operation on rows. RoPE takes the even width at or below `columns`."""
    even = max(2, columns // 2 * 2)

    def squares(given: CaseInputs) -> Run:
        x = given.normal(rows, columns)
        offsets = given.put(torch.tensor([0, rows // 3, rows // 3, rows]))
        routes = Route(offsets), Route(offsets, given.indices(rows, rows))
        sums = given.normal(3, columns)

        def run() -> Tensor:
            given.ops.add_squares(sums[1:2], x)
            for route in routes:
                given.ops.add_squares(sums, x, route)
            return sums

        return run

    def along(activation: Activation, given: CaseInputs) -> Run:
        return partial(given.ops.activate, activation, given.normal(rows, columns, spread=2))

    def hadamard(given: CaseInputs) -> Run:
        block_size = 1 << columns.bit_length() - 1
        width = 3 * block_size
        return partial(given.ops.hadamard, given.normal(rows, width), given.normal(width), block_size)

    preparations: dict[str, Callable[[CaseInputs], Run]] = {
        "rms_norm": lambda g: partial(g.ops.rms_norm, g.normal(rows, columns), g.normal(columns), 0.01),
        "center": lambda g: partial(g.ops.center, g.normal(rows, columns + 1)),
        **{activation.name.lower(): partial(along, activation) for activation in Activation},
        "rope": lambda g: partial(g.ops.rope, g.normal(2, rows, 3, even), g.normal(rows, even // 2, 2)),
        "swiglu": lambda g: partial(
            g.ops.swiglu, g.normal(rows, columns, spread=40), g.normal(rows, columns)
        ),
        "softmax": lambda g: partial(g.ops.softmax, g.normal(rows, columns, spread=4)),
        "mix": lambda g: partial(
            g.ops.mix, g.normal(rows, columns), g.indices(rows, rows, 3), g.normal(rows, 3)
        ),
        "cumsum": lambda g: partial(g.ops.cumsum, g.normal(rows, columns)),
        "add_squares": squares,
        "hadamard": hadamard,
    }
    return [Case(op, F32, f"{rows}x{columns}", prepare) for op, prepare in preparations.items()]


def scan(tokens: int, groups: int, heads: int, head_dim: int, size: int, *, kind: str) -> Case:
    """A scan of the `kind` "mamba1" (with an A for each row of the state), "mamba2", "delta" or "kda" (with
    g).

    The last state is compared too.
    """

    def prepare(g: CaseInputs) -> Run:
        recurrence = Recurrence(
            queries=g.normal(2, tokens, groups, size),
            keys=g.normal(2, tokens, groups, size, spread=size**-0.5),
            values=g.normal(2, tokens, heads, head_dim),
            dt=g.normal(2, tokens, heads).abs(),
            A=-g.normal(heads, size if kind == "mamba1" else 1).square(),
            beta=g.put(g.on_host(2, tokens, heads).sigmoid()) if kind in ("delta", "kda") else None,
            g=g.normal(2, tokens, groups, size).abs() if kind == "kda" else None,
        )
        state = g.normal(*recurrence.state_shape)
        return lambda: torch.cat([x.flatten() for x in g.ops.scan(recurrence, state)])

    return Case("scan", F32, f"{kind}-{tokens}x{heads}x{head_dim}x{size}", prepare)
