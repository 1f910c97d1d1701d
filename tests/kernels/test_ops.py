"""Each operation, on each instruction set, against float64; and the same bits from all of them."""

import signal
import time

import numpy as np
import pytest
import torch
from support.codec import encode, every_type

from ggufsmith.formats import blocks as t
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.codec import instruction_sets
from ggufsmith.kernels.native import CpuOps
from ggufsmith.kernels.ops import Route
from ggufsmith.kernels.reference import ReferenceOps


@pytest.fixture
def check(monkeypatch):
    def compare(operation, *inputs, rounding=False, exact_inputs=None):
        expected = operation(ReferenceOps(), *(x.double() for x in exact_inputs or inputs))
        results = []
        for threads, isa in enumerate([*instruction_sets(), instruction_sets()[-1]], 1):
            monkeypatch.setenv("GGUFSMITH_ISA", isa)
            results.append(operation(CpuOps(threads, rounding), *inputs))
        assert results[0].shape == expected.shape
        assert (results[0] - expected).norm() <= 2e-6 * expected.norm()
        assert all(torch.equal(result, results[0]) for result in results)

    torch.manual_seed(0)
    return compare


def rounded(x, type):
    """Activations as llama.cpp rounds them for a weight of this type."""
    if not type.quantized:
        return x
    runs = x.view(len(x), -1, 256 if type.size == 256 else 32)
    peak = runs.abs().amax(-1, keepdim=True)
    step = peak / 127 if type.size == 256 else (peak / 127).half().float()
    return ((runs * torch.div(torch.tensor(127.0), peak)).round() * step).view_as(x)


def matmul(shape, type, route=None, rows=None):
    layout = Layout(shape, type)
    rows = encode(torch.randn(layout.rows, layout.columns).numpy(), type) if rows is None else rows
    return lambda ops, x: ops.matmul(ops.load(layout, rows), x, route)


@every_type
@pytest.mark.parametrize("rounding", [False, True])
@pytest.mark.parametrize(("tokens", "rows", "blocks"), [(1, 1, 1), (23, 45, 3)])
def test_matmul(check, type, rounding, tokens, rows, blocks):
    columns = blocks * (type.size if type.quantized else 91)
    x = torch.randn(tokens, columns)
    check(
        matmul((rows, columns), type),
        x,
        rounding=rounding,
        exact_inputs=[rounded(x, type) if rounding else x],
    )


@pytest.mark.parametrize("type", [type for type in t.TYPES.values() if type.quantized], ids=str)
def test_extreme_codes_do_not_saturate_the_integer_sums(check, type):
    values = np.float32([[1], [-1]]).repeat(256, 1)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    check(
        matmul((2, 256), type, rows=encode(values, type)), x, rounding=True, exact_inputs=[rounded(x, type)]
    )


@pytest.mark.parametrize("type", [t.BF16, t.Q4_K, t.IQ4_NL], ids=str)
@pytest.mark.parametrize("gathered", [False, True])
def test_matmul_by_expert(check, type, gathered):
    route = Route(torch.tensor([0, 7, 7, 8, 20]), torch.randint(5, (20,)) if gathered else None)
    x = torch.randn(5 if gathered else 20, 256)
    check(matmul((4, 530, 256), type, route), x, rounding=True, exact_inputs=[rounded(x, type)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("tokens", "start", "heads", "kv_heads", "key_size", "value_size"),
    [(1, 0, 1, 1, 2, 2), (1, 130, 9, 3, 64, 64), (101, 0, 4, 2, 80, 80), (19, 40, 5, 5, 22, 13)],
)
def test_attention(check, dtype, tokens, start, heads, kv_heads, key_size, value_size):
    k, v = (torch.randn(2, kv_heads, start + tokens + 3, size).to(dtype) for size in (key_size, value_size))
    k[:, :, -3:] = v[:, :, -3:] = torch.nan  # cells that are not filled yet
    check(lambda ops, q: ops.attention(q, k, v, start, 0.3), torch.randn(2, tokens, heads, key_size))


@pytest.mark.parametrize("columns", [2, 38, 5000])
def test_row_operations(check, columns):
    x, y = torch.randn(2, 9, columns)
    picks = torch.randint(9, (4, 3))
    check(lambda ops, x, gain: ops.rms_norm(x, gain, 0.01), x, y[0])
    check(lambda ops, gate, up: ops.swiglu(gate, up), x * 40, y)
    check(lambda ops, x: ops.softmax(x), x * 4)
    check(lambda ops, x, shares: ops.mix(x, picks, shares), x, torch.rand(4, 3))
    check(
        lambda ops, x, turns: ops.rope(x, turns),
        torch.randn(2, 5, 3, columns),
        torch.randn(5, columns // 2, 2),
    )

    def squares(ops, x):
        sums = torch.ones(columns, dtype=x.dtype)
        ops.add_squares(sums, x)
        ops.add_squares(sums, x, picks[0])
        return sums

    check(squares, x)


def test_the_core_refuses_shapes_that_would_read_out_of_bounds():
    ops, x = CpuOps(1, True), torch.zeros(2, 32)
    with pytest.raises(ValueError, match="do not fit"):
        matmul((4, 64), t.Q8_0)(ops, x)
    with pytest.raises(ValueError, match="out of range"):
        matmul((4, 32), t.Q8_0, Route(torch.tensor([0, 1]), torch.tensor([2])))(ops, x)
    with pytest.raises(ValueError, match="shapes disagree"):
        ops.attention(torch.zeros(1, 2, 1, 4), torch.zeros(1, 1, 2, 4), torch.zeros(1, 1, 2, 4), 1, 1.0)


def test_a_signal_stops_a_long_matmul_and_the_pool_works_on():
    def interrupt(number, frame):
        raise KeyboardInterrupt

    ops, x = CpuOps(2, False), torch.zeros(4096, 8192)
    weight = ops.load(Layout((32768, 8192), t.BF16), np.zeros((32768, 16384), np.uint8))
    previous = signal.signal(signal.SIGALRM, interrupt)
    start = time.monotonic()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            ops.matmul(weight, x)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert time.monotonic() - start < 2.2
    assert ops.softmax(x[:64]).sum() == 64
