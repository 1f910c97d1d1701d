"""Cases on stored weights: dequantizing, matmul and encoding."""

from itertools import accumulate

import gguf
import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.formats.blocks import F32, Q1_0, Q2_0, BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.algebra import CpuAlgebra
from ggufsmith.kernels.codec import transcode
from ggufsmith.kernels.gpu.encoder import GpuEncoder
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.ops import Route, activation_run
from ggufsmith.kernels.suite.case import Case, Inputs, Run

# Tiles round both factors to half precision, each by at most 2^-11.
_HALF_TILES = 2**-10
_DISTINCT_ROWS = 251  # more would only make a benchmark slow to set up


def oracle_decode(rows: Bytes, type: BlockType) -> Floats:
    """By the gguf package. It lacks Q1_0 and Q2_0, which are a scale and then signs, or codes from -1 to
    2."""
    if type not in (Q1_0, Q2_0):
        return gguf.dequantize(rows, gguf.GGMLQuantizationType(type.id))
    blocks = rows.reshape(-1, type.bytes)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = (2 * bits if type == Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2]) - 1
    return (blocks[:, :2].copy().view(np.float16).astype(np.float32) * levels).reshape(len(rows), -1)


def rounded(x: Tensor, type: BlockType) -> Tensor:
    """Activations as llama.cpp rounds them for a weight of this type."""
    if not (run := activation_run(type)):
        return x
    runs = x.view(len(x), -1, run)
    peak = runs.abs().amax(-1, keepdim=True)
    step = peak / 127 if run == 256 else (peak / 127).half().float()
    return ((runs * torch.div(torch.tensor(127.0), peak)).round() * step).view_as(x)


def _stored(given: Inputs, layout: Layout) -> Bytes:
    values = given.on_host(min(layout.rows, _DISTINCT_ROWS), layout.columns).numpy()
    return transcode(values.view(np.uint8), F32, layout.type)[0][np.arange(layout.rows) % len(values)]


def dequant(type: BlockType, rows: int, columns: int, picked: int = 0) -> Case:
    def prepare(given: Inputs) -> Run:
        layout = Layout((rows, columns), type)
        stored, picks = _stored(given, layout), given.picks(rows, picked) if picked else None
        if given.exact:
            return lambda: torch.tensor(oracle_decode(stored, type))[slice(None) if picks is None else picks]
        weight = given.ops.load(layout, stored)
        return lambda: given.ops.dequantize(weight, picks)

    return Case(
        "dequant", type, f"{rows}x{columns}" + (f",gather{picked}" if picked else ""), prepare, on_gpu=0
    )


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
    """With `counts`, each expert meets that many tokens: in order if they add up, or else at random."""

    def prepare(given: Inputs) -> Run:
        layout = Layout((max(1, len(counts)), rows, columns), type)
        weight, x = given.ops.load(layout, _stored(given, layout)), given.on_host(tokens, columns) * spread
        x, route = given.put(rounded(x, type) if rounding and given.exact else x), None
        if counts:
            sources = None if sum(counts) == tokens else given.picks(tokens, sum(counts))
            route = Route(given.put(torch.tensor([0, *accumulate(counts)])), sources)
        return lambda: given.ops.matmul(weight, x, route)

    shape = f"{tokens}x{rows}x{columns},{'int8' if rounding else 'float'}"
    shape += f",experts{len(counts)}x{sum(counts)}" if counts else ""
    shape += f",spread{spread:g}" if spread != 1 else ""
    return Case("matmul", type, shape, prepare, _HALF_TILES, rounding)


def encode(type: BlockType, rows: int, columns: int, *, weighted: bool) -> Case:
    """A GPU must give the CPU's bytes. Rows run from large values to those whose scales are subnormal."""

    def prepare(given: Inputs) -> Run:
        values = given.on_host(rows, columns) * torch.logspace(1, -5, rows)[:, None]
        importance = given.on_host(columns).exp() if weighted else None
        if isinstance(given.ops, GpuOps):
            encoder, placed = GpuEncoder(given.ops), given.put(values)
            weights = None if importance is None else given.put(importance)
            return lambda: encoder.encode(placed, type, weights)
        array = None if importance is None else importance.numpy()
        return lambda: torch.from_numpy(transcode(values.numpy().view(np.uint8), F32, type, array)[0])

    return Case("encode", type, f"{rows}x{columns}" + (",imatrix" if weighted else ""), prepare, on_gpu=0)


def feedback(type: BlockType, rows: int) -> Case:
    """A span of two matrices, rounded under made-up tables of feedback. A GPU must give the CPU's bytes."""

    def prepare(given: Inputs) -> Run:
        span = CpuAlgebra.SPAN
        groups = torch.arange(span, dtype=torch.int32).view(-1, 8) % type.size
        values, column = given.on_host(2, span, rows), torch.stack([groups.flip(0), groups]).flatten(1)
        tables = column, given.on_host(2, span).exp(), given.on_host(2, span, span) / 50
        if isinstance(given.ops, GpuOps):
            encoder = GpuEncoder(given.ops)
            return lambda: encoder.encode_with_feedback(type, *map(given.put, (values, *tables)))
        return lambda: CpuAlgebra(1).round_span(type, values.clone(), *tables)

    return Case("feedback", type, f"2x{rows}x{CpuAlgebra.SPAN}", prepare, on_gpu=0)
