"""Launches at the sizes of large models keep to a GPU's grid, and no index of theirs overflows."""

from dataclasses import dataclass

import pytest
import torch
from emulator.drivers import KernelFault, LastBlockDevice

from ggufsmith.base.memory import MemoryBudget
from ggufsmith.formats.blocks import BF16, F16, IQ2_S, Q4_K, Q8_0
from ggufsmith.kernels.algebra import SPAN
from ggufsmith.kernels.checks import Crossovers
from ggufsmith.kernels.gpu.device import Program
from ggufsmith.kernels.gpu.encoder import GpuEncoder
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.operands import Activation, AttentionParams, Cache, DeviceStarts, Route, Weight

pytestmark = [pytest.mark.emulated, pytest.mark.full]

MEMORY = MemoryBudget(1 << 40).with_gpu(141 << 30, unified=False)
TOKENS = MEMORY.batch_tokens(1)
HEAD_SIZE = 128


@dataclass(frozen=True)
class Shape:
    hidden: int
    width: int
    heads: int
    kv_heads: int
    vocabulary: int


SHAPES = [
    pytest.param(Shape(4096, 14336, 32, 8, 128256), id="8B"),
    pytest.param(Shape(8192, 28672, 64, 8, 128256), id="70B"),
    pytest.param(Shape(2048, 768, 32, 4, 151936), id="30B-A3B"),
]


def zeros(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(type, matrices, rows, columns):
    data = zeros(matrices, rows, type.row_bytes(columns), dtype=torch.uint8)
    return Weight((matrices, rows, columns), type, data)


def cache(type, slots, heads, capacity):
    return Cache(type, HEAD_SIZE, zeros(slots, heads, capacity, type.row_bytes(HEAD_SIZE), dtype=torch.uint8))


@pytest.fixture
def ops():
    return GpuOps(LastBlockDevice(), True, memory=MEMORY)


@pytest.mark.parametrize("shape", SHAPES)
def test_matrices(ops, shape):
    blas = GpuOps(ops.device, True, memory=MEMORY, crossovers=Crossovers(blas=1))
    for rows, columns in ((shape.hidden, shape.width), (shape.vocabulary, shape.hidden)):
        matrix = weight(Q4_K, 1, rows, columns)
        ops.matmul(matrix, zeros(1, columns))
        ops.matmul(matrix, zeros(TOKENS, columns))
        blas.matmul(matrix, zeros(TOKENS, columns))
    for_blas = {"dequantize_halves", "scale_rows_by"}
    assert ops.device.launched == {"stage_codes", "matvec", "stage_halves", "matmul", *for_blas}


@pytest.mark.parametrize("type", [Q4_K, BF16], ids=str)
def test_experts(ops, type):
    """Each expert but the last has one row past a whole tile, so that the grid's last block has work."""
    experts = 128
    assignments = 8 * TOKENS
    offsets = torch.tensor([*range(0, experts * 257, 257), assignments])
    gathering = Route(offsets, torch.full((assignments,), TOKENS - 1))
    ops.matmul(weight(type, experts, 768, 2048), zeros(TOKENS, 2048), gathering)
    ops.matmul(weight(type, experts, 2048, 768), zeros(assignments, 768), Route(offsets))
    ops.add_squares(zeros(experts, 2048), zeros(TOKENS, 2048), gathering)
    ops.mix(zeros(assignments, 2048), torch.full((TOKENS, 8), assignments - 1), zeros(TOKENS, 8))
    assert ops.device.launched == {"stage_halves", "matmul", "add_squares", "mix"}


@pytest.mark.parametrize("shape", SHAPES)
def test_rows(ops, shape):
    wide = zeros(8 * TOKENS, shape.width)
    ops.swiglu(wide, wide)
    ops.activate(Activation.GELU, wide)
    ops.softmax(zeros(TOKENS, shape.vocabulary))
    ops.rms_norm(zeros(TOKENS * shape.heads, HEAD_SIZE), zeros(HEAD_SIZE), 1e-5)
    ops.rope(zeros(1, TOKENS, shape.heads, HEAD_SIZE), zeros(TOKENS, HEAD_SIZE // 2, 2))
    ops.add_squares(zeros(1, shape.width), zeros(TOKENS, shape.width))
    assert len(ops.device.launched) == 6


@pytest.mark.parametrize("shape", SHAPES)
def test_attention(ops, shape):
    params = AttentionParams(1)

    def operands(sequences, tokens, capacity):
        q = zeros(sequences, tokens, shape.heads, HEAD_SIZE)
        kv = zeros(sequences, tokens, shape.kv_heads, HEAD_SIZE)
        cells = cache(F16, sequences, shape.kv_heads, capacity)
        return q, kv, kv, cells, cells

    for sequences, tokens in ((TOKENS // 512, 512), (TOKENS, 1), (1, 131072)):
        ops.attend(*operands(sequences, tokens, tokens), [(slot, 0) for slot in range(sequences)], params)
    ops.attend_at(
        *operands(64, 1, 131072), DeviceStarts(torch.arange(64), torch.full((64,), 300), 131072), params
    )
    assert ops.device.launched == {"store", "attention", "merge"}


def test_the_most_that_is_dequantized_at_once(ops):
    rows = MEMORY.dequantized_weights // 2048
    assert ops.dequantize(weight(Q8_0, 1, rows, 2048).data, Q8_0).numel() > 1 << 32


@pytest.mark.parametrize("type", [Q4_K, IQ2_S], ids=str)
def test_encoders(ops, type):
    encoder = GpuEncoder(ops.device, ops.dequantize)
    weights = MEMORY.tile_weights
    for rows in (1, weights // 256):
        encoder.encode(zeros(rows, weights // rows), type, zeros(weights // rows))
    for matrices in (1, 128):
        columns = (torch.arange(SPAN, dtype=torch.int32) % type.size).repeat(matrices, 1)
        tables = columns, zeros(matrices, SPAN), zeros(matrices, SPAN, SPAN)
        encoder.encode_with_feedback(type, zeros(matrices, SPAN, weights // SPAN // matrices), *tables)
    assert ops.device.launched == {"encode", "feedback"}


def test_an_index_of_32_bits_is_caught(ops, monkeypatch):
    source = Program.source
    monkeypatch.setattr(
        Program, "source", lambda *given: source(*given).replace("Offset(BLOCK_X)", "BLOCK_X")
    )
    wide = zeros(8 * TOKENS, 28672)
    with pytest.raises(KernelFault, match="overflow"):
        ops.swiglu(wide, wide)
