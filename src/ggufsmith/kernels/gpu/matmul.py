"""Chooses and launches the kernels of a matmul by quantized weights, and those that dequantize."""

import torch
from torch import Tensor

from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.gpu import programs
from ggufsmith.kernels.gpu.device import KernelDevice, Program
from ggufsmith.kernels.gpu.programs import padded
from ggufsmith.kernels.operands import Route, Weight

_FEW_TOKENS = 8
_LARGEST_BLAS_TILE = 1 << 27  # weights


def dequantize(device: KernelDevice, blocks: Tensor, type: BlockType, dtype: torch.dtype) -> Tensor:
    """Values [..., columns] in float32 or FP16, from contiguous bytes [..., row_bytes] on the device."""
    columns = blocks.shape[-1] // type.bytes * type.size
    out = blocks.new_empty((*blocks.shape[:-1], columns), dtype=dtype)
    groups = out.numel() // 32
    program = programs.dequantize(type)
    kernel = "dequantize_halves" if dtype == torch.float16 else "dequantize"
    device.launch(
        program, kernel, (cdiv(groups, program.threads), 1, 1), blocks, device.codebook(type), out, groups
    )
    return out


def _stage_halves(device: KernelDevice, x: Tensor, block: int, width: int) -> tuple[Tensor, Tensor]:
    """Activations as FP16 [tokens, width], and the scales [tokens] that keep them from overflowing."""
    halves = x.new_empty((len(x), width), dtype=torch.float16)
    scales = x.new_empty(len(x))
    device.launch(programs.stage(block), "stage_halves", (len(x), 1, 1), x, halves, scales, x.shape[1], width)
    return halves, scales


def blas_matmul(device: KernelDevice, weight: Weight, x: Tensor, block: int, room: int) -> Tensor:
    """As `matmul` by one matrix, which is dequantized for the vendor's BLAS, `room` weights at a time.

    The factors are those that our tiled kernel multiplies, and the result is float32, so no sum overflows.
    """
    halves, scales = _stage_halves(device, x, block, weight.columns)
    # A power of two of rows keeps tiles aligned, and seldom changes with the free memory.
    fitting = max(1, min(room, _LARGEST_BLAS_TILE) // weight.columns)
    tile_rows = 1 << (fitting.bit_length() - 1)

    def product(blocks: Tensor) -> Tensor:
        return device.half_product(halves, dequantize(device, blocks, weight.type, torch.float16).T)

    blocks = weight.data[0]
    if len(blocks) <= fitting:
        out = product(blocks)
    else:
        out = x.new_empty((len(x), len(blocks)))
        for start in range(0, len(blocks), tile_rows):
            rows = slice(start, start + tile_rows)
            out[:, rows] = product(blocks[rows])
    device.launch(programs.ROWS, "scale_rows_by", (len(x), 1, 1), out, scales, len(blocks))
    return out


def _tile(device: KernelDevice, weight: Weight, tokens: int) -> Program:
    """The largest tile that fits, that each expert's tokens about fill, and that leaves no processor idle."""
    limits = device.limits
    rows = weight.data.shape[1]
    for tile_rows, tile_tokens in reversed(programs.MATMUL_TILES):
        program = programs.matmul(weight.type, limits, tile_rows, tile_tokens)
        if (
            program.shared <= limits.shared
            and tokens >= 0.7 * tile_tokens * weight.matrices
            and cdiv(rows, tile_rows) * cdiv(tokens, tile_tokens) >= 0.9 * limits.processors
        ):
            break
    return program


def matmul(device: KernelDevice, weight: Weight, x: Tensor, route: Route | None, block: int) -> Tensor:
    """As `Ops.matmul`. Unless `block` is 0, activations are rounded to int8 in blocks of that many."""
    offsets = route.offsets if route else None
    input_rows = route.input_rows.contiguous() if route and route.input_rows is not None else None
    tokens = len(x if input_rows is None else input_rows)
    rows = weight.data.shape[1]
    columns = weight.columns
    experts = weight.matrices if route else 0
    out = x.new_empty((tokens, rows))
    if tokens == 0:
        return out
    weights = weight.data, device.codebook(weight.type)
    rest = offsets, input_rows, out, rows, columns, tokens, experts, int(input_rows is not None)

    if tokens <= max(_FEW_TOKENS, 2 * experts):
        if block:
            codes = x.new_empty((len(x), columns // 32, 12), dtype=torch.int32)
            stage = programs.stage(block)
            device.launch(
                stage, "stage_codes", (len(x), cdiv(columns, 8 * stage.threads), 1), x, codes, columns
            )
            x = codes
        elif x.storage_offset() % 4:  # the kernel loads four floats at a time
            x = x.clone()
        threads = programs.MATVEC_THREADS[columns >= 4096]
        program = programs.matvec(weight.type, 1 if route or tokens == 1 else 4, block > 0, threads)
        grid = cdiv(rows, program["ROWS"]), cdiv(tokens, program["TOKENS"]), 1
        device.launch(program, "matvec", grid, *weights, x, *rest)
        return out

    halves, scales = _stage_halves(device, x, block, padded(columns, 64))
    program = _tile(device, weight, tokens)
    grid = cdiv(tokens, program["TOKENS"]) + max(0, experts - 1), cdiv(rows, program.threads // 2), 1
    device.launch(program, "matmul", grid, *weights, halves, scales, *rest)
    return out
