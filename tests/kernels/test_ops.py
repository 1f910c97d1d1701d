"""What is particular to the CPU's operations. test_suite.py compares every backend with float64."""

import signal

import numpy as np
import pytest
import torch
from support.codec import encode

from ggufsmith.formats import blocks as t
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.codec import decode, instruction_sets
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.operands import AttentionParams, Route
from ggufsmith.kernels.ops import Ops
from ggufsmith.kernels.torch_matmul import round_to_int8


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
    expected = round_to_int8(x, type).double() @ torch.from_numpy(decode(rows, type)).double().T
    assert (matmul((2, 256), type, rows=rows)(CpuOps(1, True), x) - expected).norm() <= 2e-6 * expected.norm()


@pytest.mark.parametrize("type", t.TYPES.values(), ids=str)
@pytest.mark.parametrize("isa", instruction_sets())
def test_a_resident_weight_gives_the_same_bits_for_any_number_of_tokens(monkeypatch, type, isa):
    """Random bytes have every code and sub-scale."""
    monkeypatch.setenv("GGUFSMITH_ISA", isa)
    counts = torch.tensor([1, 0, 2, 3, 11, 40])
    layout = Layout((len(counts), 37, 512 + type.size), type)
    blocks = np.random.default_rng(0).integers(
        0, 256, (3 * layout.rows * layout.columns // type.size, type.bytes), np.uint8
    )
    blocks = blocks[abs(decode(blocks, type)).max(1) < 1e9]
    rows = np.resize(blocks, (layout.rows, layout.row_bytes))
    x, tokens = torch.randn(40, layout.columns), torch.cat([torch.arange(count) for count in counts])
    route = Route(torch.tensor([0, *counts.cumsum(0)]), tokens)
    for ops in CpuOps(2, True), CpuOps(1, False):
        stored, resident = ops.load(layout, rows), ops.load(layout, rows, resident=True)
        whole = ops.matmul(stored, x, Route(torch.arange(7) * 40, torch.arange(40).repeat(6))).view(6, 40, -1)
        expected = torch.cat([results[:count] for results, count in zip(whole, counts, strict=True)])
        for weight in stored, resident:
            assert torch.equal(ops.matmul(weight, x, route), expected)
        assert resident.data.numel() <= ops.resident_bytes(layout)


@pytest.mark.parametrize("type", t.CACHE_TYPES, ids=str)
@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize(
    "params",
    [
        AttentionParams(0.2),
        AttentionParams(0.2, True, 70, 3.0, torch.tensor([0.1, 0.01]), torch.tensor([2.0, -1.0])),
    ],
    ids=["plain", "options"],
)
def test_a_query_gives_the_same_bits_alone_and_in_a_prompt(monkeypatch, type, isa, params):
    monkeypatch.setenv("GGUFSMITH_ISA", isa)
    ops, size, length = CpuOps(2, True), 96 if type.quantized else 75, 128
    q, k, v = torch.randn(3, 2, length, 2, size)
    whole, stepped = ([ops.new_cache(type, 2, 2, length, size) for _ in "kv"] for _ in range(2))
    expected = Ops.attend(ops, q, k, v, *whole, [(1, 0), (0, 0)], params)
    ops.attend(q[:1, :50], k[:1, :50], v[:1, :50], *stepped, [(1, 0)], params)
    at = torch.tensor([50, 0])
    for count in (1, 2, 1, 3, 1, 5) * 6:
        indices = torch.arange(2)[:, None], at[:, None] + torch.arange(count)
        slots_and_starts = list(zip((1, 0), at.tolist(), strict=True))
        assert torch.equal(
            ops.attend(q[indices], k[indices], v[indices], *stepped, slots_and_starts, params),
            expected[indices],
        )
        at += count
    assert all(torch.equal(a.data[1], b.data[1]) for a, b in zip(whole, stepped, strict=True))


@pytest.mark.parametrize("isa", instruction_sets())
def test_attend_rounds_to_half_precision_as_torch_does(monkeypatch, isa):
    monkeypatch.setenv("GGUFSMITH_ISA", isa)
    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.half).float()
    middles = (halves + torch.cat([halves[1:], torch.tensor([65536.0])])) / 2
    x = torch.cat([halves, middles, middles.nextafter(halves), torch.tensor([1e30, torch.inf, 1e-40])])
    ops, x = CpuOps(1, True), torch.cat([x, -x]).view(1, 1, 1, -1)
    cache = ops.new_cache(t.F16, 1, 1, 1, x.shape[3])
    ops.attend(x, x, x, cache, cache, [(0, 0)], AttentionParams(1))
    assert torch.equal(cache.data, x.half().view(torch.uint8))


@pytest.mark.parametrize("type", t.CACHE_TYPES, ids=str)
def test_a_value_that_is_not_finite_does_not_vanish_in_the_cache(type):
    ops, x = CpuOps(1, True), torch.ones(1, 1, 1, 32)
    cache = ops.new_cache(type, 1, 1, 1, 32)
    ops.store(cache, x.index_fill(3, torch.tensor(5), torch.nan), 0)
    assert ops.attention(x, cache, cache, 0, AttentionParams(1)).isnan().any()
    spoiled, values = x.index_fill(3, torch.tensor(5), torch.nan), ops.new_cache(type, 1, 1, 1, 32)
    assert ops.attend(x, spoiled, x, cache, values, [(0, 0)], AttentionParams(1)).isnan().any()


def test_the_core_refuses_shapes_that_would_read_out_of_bounds():
    ops, x = CpuOps(1, True), torch.zeros(2, 32)
    with pytest.raises(ValueError, match="do not fit"):
        matmul((4, 64), t.Q8_0)(ops, x)
    with pytest.raises(ValueError, match="out of range"):
        matmul((4, 32), t.Q8_0, Route(torch.tensor([0, 1]), torch.tensor([2])))(ops, x)
    q, cache = torch.zeros(1, 2, 1, 4), ops.new_cache(t.F16, 1, 1, 2, 4)
    with pytest.raises(ValueError, match="shapes disagree"):
        ops.attention(q, cache, cache, 1, AttentionParams(1))
    with pytest.raises(ValueError, match="options disagree"):
        ops.attention(q, cache, cache, 0, AttentionParams(1, mask=torch.zeros(1, 2, 1)))
    for place in (1, 0), (-1, 0), (0, 1), (0, -1):
        with pytest.raises(ValueError, match="shapes disagree"):
            ops.attend(q, q, q, cache, cache, [place], AttentionParams(1))
    resident = ops.load(Layout((4, 64), t.Q8_0), np.zeros((4, 68), np.uint8), resident=True)
    with pytest.raises(ValueError, match="do not fit"):
        ops.matmul(resident, x)


def test_a_signal_stops_a_long_matmul_and_the_pool_works_on(monkeypatch):
    def interrupt(number, frame):
        raise KeyboardInterrupt

    ops, x = CpuOps(2, False), torch.zeros(4096, 8192)
    weight = ops.load(Layout((32768, 8192), t.BF16), np.zeros((32768, 16384), np.uint8))
    previous = signal.signal(signal.SIGALRM, interrupt)
    out = np.zeros((4096, 32768), np.float32)
    out[:, ::1024] = 1  # which stay where no product was made
    monkeypatch.setattr(ops, "_empty", lambda *shape: out)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            ops.matmul(weight, x)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert out[:, ::1024].mean() > 0.5
    monkeypatch.undo()
    assert ops.softmax(x[:64]).sum() == 64
