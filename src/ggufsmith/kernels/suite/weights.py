"""Cases on stored weights: dequantizing, matmul and encoding."""

from itertools import accumulate

import gguf
import numpy as np
import torch

from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.formats.blocks import F32, Q1_0, Q2_0, BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.algebra import SPAN
from ggufsmith.kernels.codec import transcode
from ggufsmith.kernels.cpu_algebra import CpuAlgebra
from ggufsmith.kernels.gpu import matmul as gpu_matmul
from ggufsmith.kernels.gpu.encoder import GpuEncoder
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.operands import Route
from ggufsmith.kernels.suite.case import Case, CaseInputs, Run
from ggufsmith.kernels.torch_matmul import round_to_int8

# Tiles round both factors to half precision, each by at most 2^-11.
_HALF_TILES = 2**-10
_DISTINCT_ROWS = 251  # more would only make a benchmark slow to set up


def oracle_decode(rows: Bytes, type: BlockType) -> Floats:
    """Rows as the gguf package decodes them.

    It lacks Q1_0 and Q2_0, which are a scale and then signs, or codes from -1 to 2.
    """
    if type not in (Q1_0, Q2_0):
        return gguf.dequantize(rows, gguf.GGMLQuantizationType(type.id))
    blocks = rows.reshape(-1, type.bytes)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = (2 * bits if type == Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2]) - 1
    return (blocks[:, :2].copy().view(np.float16).astype(np.float32) * levels).reshape(len(rows), -1)


def random_rows(given: CaseInputs, layout: Layout) -> Bytes:
    values = given.on_host(min(layout.rows, _DISTINCT_ROWS), layout.columns).numpy()
    return transcode(values.view(np.uint8), F32, layout.type)[0][np.arange(layout.rows) % len(values)]


def dequant(type: BlockType, rows: int, columns: int) -> Case:
    def prepare(given: CaseInputs) -> Run:
        stored = random_rows(given, Layout((rows, columns), type))
        if given.exact:
            return lambda: torch.tensor(oracle_decode(stored, type))
        blocks = given.put(torch.from_numpy(stored))
        return lambda: given.ops.dequantize(blocks, type)

    return Case("dequant", type, f"{rows}x{columns}", prepare, on_gpu=0)


def dequant_halves(type: BlockType, rows: int, columns: int) -> Case:
    """The FP16 matrix that the vendor's BLAS is given."""

    def prepare(given: CaseInputs) -> Run:
        stored = random_rows(given, Layout((rows, columns), type))
        if given.exact:
            return lambda: torch.tensor(oracle_decode(stored, type)).half()
        ops = given.ops
        blocks = given.put(torch.from_numpy(stored))
        if isinstance(ops, GpuOps):
            return lambda: gpu_matmul.dequantize(ops.device, blocks, type, torch.float16)
        return lambda: ops.dequantize(blocks, type).half()

    return Case("dequant", type, f"{rows}x{columns},halves", prepare, _HALF_TILES)


def matmul(
    type: BlockType,
    tokens: int,
    rows: int,
    columns: int,
    *,
    rounding: bool,
    counts: tuple[int, ...] = (),
    spread: float = 1,
) -> Case:
    """A case of matmul.

    With `counts`, each expert meets that many tokens: in order if they add up, or else at random.
    """

    def prepare(given: CaseInputs) -> Run:
        layout = Layout((max(1, len(counts)), rows, columns), type)
        weight = given.ops.load(layout, random_rows(given, layout))
        x = given.on_host(tokens, columns) * spread
        x = given.put(round_to_int8(x, type) if rounding and given.exact else x)
        route = None
        if counts:
            input_rows = None if sum(counts) == tokens else given.indices(tokens, sum(counts))
            route = Route(given.put(torch.tensor([0, *accumulate(counts)])), input_rows)
        return lambda: given.ops.matmul(weight, x, route)

    shape = f"{tokens}x{rows}x{columns},{'int8' if rounding else 'float'}"
    shape += f",experts{len(counts)}x{sum(counts)}" if counts else ""
    shape += f",spread{spread:g}" if spread != 1 else ""
    return Case("matmul", type, shape, prepare, _HALF_TILES, rounding)


def blas_matmul(type: BlockType, rows: int, columns: int) -> Case:
    """A matmul by the vendor's BLAS. Some tokens are above FP16's range, and some far below it."""

    def prepare(given: CaseInputs) -> Run:
        layout = Layout((1, rows, columns), type)
        ops = given.ops
        weight = ops.load(layout, random_rows(given, layout))
        sizes = given.put(torch.logspace(-8, 8, 17)[:, None])
        x = given.normal(len(sizes), columns) * sizes
        if isinstance(ops, GpuOps):
            return lambda: gpu_matmul.blas_matmul(ops.device, weight, x, 0, layout.weights) / sizes
        return lambda: ops.matmul(weight, x) / sizes

    return Case("matmul", type, f"17x{rows}x{columns},blas", prepare, _HALF_TILES)


def encode(type: BlockType, rows: int, columns: int, *, weighted: bool) -> Case:
    """A GPU must give the CPU's bytes. Rows run from large values to those whose scales are subnormal."""

    def prepare(given: CaseInputs) -> Run:
        values = given.on_host(rows, columns) * torch.logspace(1, -5, rows)[:, None]
        importance = given.on_host(columns).exp() if weighted else None
        if isinstance(given.ops, GpuOps):
            encoder = GpuEncoder(given.ops.device, given.ops.dequantize)
            placed = given.put(values)
            weights = None if importance is None else given.put(importance)
            return lambda: encoder.encode(placed, type, weights)
        array = None if importance is None else importance.numpy()
        return lambda: torch.from_numpy(transcode(values.numpy().view(np.uint8), F32, type, array)[0])

    return Case("encode", type, f"{rows}x{columns}" + (",imatrix" if weighted else ""), prepare, on_gpu=0)


def feedback(type: BlockType, rows: int) -> Case:
    """A span of two matrices, rounded under made-up tables of feedback. A GPU must give the CPU's bytes."""

    def prepare(given: CaseInputs) -> Run:
        groups = torch.arange(SPAN, dtype=torch.int32).view(-1, 8) % type.size
        values = given.on_host(2, SPAN, rows)
        column = torch.stack([groups.flip(0), groups]).flatten(1)
        tables = column, given.on_host(2, SPAN).exp(), given.on_host(2, SPAN, SPAN) / 50
        if isinstance(given.ops, GpuOps):
            encoder = GpuEncoder(given.ops.device, given.ops.dequantize)
            return lambda: encoder.encode_with_feedback(type, *map(given.put, (values, *tables)))
        return lambda: CpuAlgebra(1).round_span(type, values.clone(), *tables)

    return Case("feedback", type, f"2x{rows}x{SPAN}", prepare, on_gpu=0)
