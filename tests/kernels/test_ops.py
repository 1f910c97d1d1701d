"""What is particular to the CPU's operations. test_suite.py compares every backend with float64."""

import signal
import time

import numpy as np
import pytest
import torch
from support.codec import encode

from ggufsmith.formats import blocks as t
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.codec import decode, instruction_sets
from ggufsmith.kernels.native import CpuOps
from ggufsmith.kernels.ops import Route, Scoring
from ggufsmith.kernels.suite.weights import rounded


def matmul(shape, type, route=None, rows=None):
    layout = Layout(shape, type)
    rows = encode(torch.randn(layout.rows, layout.columns).numpy(), type) if rows is None else rows
    return lambda ops, x: ops.matmul(ops.load(layout, rows), x, route)


@pytest.mark.parametrize("type", [type for type in t.TYPES.values() if type.quantized], ids=str)
@pytest.mark.parametrize("isa", instruction_sets())
def test_extreme_codes_do_not_saturate_the_integer_sums(monkeypatch, type, isa):
    monkeypatch.setenv("GGUFSMITH_ISA", isa)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    rows = encode(x.numpy(), type)
    expected = rounded(x, type).double() @ torch.from_numpy(decode(rows, type)).double().T
    assert (matmul((2, 256), type, rows=rows)(CpuOps(1, True), x) - expected).norm() <= 2e-6 * expected.norm()


@pytest.mark.parametrize("type", t.CACHE_TYPES, ids=str)
def test_a_value_that_is_not_finite_does_not_vanish_in_the_cache(type):
    ops, x = CpuOps(1, True), torch.ones(1, 1, 1, 32)
    cache = ops.new_cache(type, 1, 1, 1, 32)
    ops.store(cache, x.index_fill(3, torch.tensor(5), torch.nan), 0)
    assert ops.attention(x, cache, cache, 0, Scoring(1)).isnan().any()


def test_the_core_refuses_shapes_that_would_read_out_of_bounds():
    ops, x = CpuOps(1, True), torch.zeros(2, 32)
    with pytest.raises(ValueError, match="do not fit"):
        matmul((4, 64), t.Q8_0)(ops, x)
    with pytest.raises(ValueError, match="out of range"):
        matmul((4, 32), t.Q8_0, Route(torch.tensor([0, 1]), torch.tensor([2])))(ops, x)
    q, cache = torch.zeros(1, 2, 1, 4), ops.new_cache(t.F16, 1, 1, 2, 4)
    with pytest.raises(ValueError, match="shapes disagree"):
        ops.attention(q, cache, cache, 1, Scoring(1))
    with pytest.raises(ValueError, match="options disagree"):
        ops.attention(q, cache, cache, 0, Scoring(1, mask=torch.zeros(1, 2, 1)))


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
