"""Chooses and launches the kernels of a matmul."""

import torch
from torch import Tensor

from ggufsmith.kernels.gpu import programs
from ggufsmith.kernels.gpu.device import Device, Program
from ggufsmith.kernels.gpu.programs import padded, pieces
from ggufsmith.kernels.ops import Route, Weight

_FEW_TOKENS = 8


def _tile(device: Device, weight: Weight, count: int) -> Program:
    """The largest that fits, that each expert's tokens about fill, and that leaves no processor idle."""
    limits, rows = device.limits, weight.data.shape[1]
    for tile_rows, tile_tokens in reversed(programs.MATMUL_TILES):
        program = programs.matmul(weight.type, limits, tile_rows, tile_tokens)
        if (
            program.shared <= limits.shared
            and count >= 0.7 * tile_tokens * weight.matrices
            and pieces(rows, tile_rows) * pieces(count, tile_tokens) >= 0.9 * limits.processors
        ):
            break
    return program


def matmul(device: Device, weight: Weight, book: Tensor, x: Tensor, route: Route | None, run: int) -> Tensor:
    """Unless `run` is 0, activations are rounded to int8 in runs of that many."""
    offsets, sources = (route.offsets, route.tokens) if route else (None, None)
    sources = None if sources is None else sources.contiguous()
    count, rows = len(x if sources is None else sources), weight.data.shape[1]
    experts, columns = weight.matrices if route else 0, padded(weight.columns, 32)
    out = x.new_empty((count, rows))
    if count == 0:
        return out
    rest = offsets, sources, out, rows, columns, count, experts, int(sources is not None)

    if count <= max(_FEW_TOKENS, 2 * experts):
        if run:
            codes, stage = x.new_empty((len(x), columns // 32, 12), dtype=torch.int32), programs.stage(run)
            grid = len(x), pieces(columns, 8 * stage.threads), 1
            device.launch(stage, "stage_codes", grid, x, codes, columns)
            x = codes
        elif columns != weight.columns or x.storage_offset() % 4:
            x = torch.cat([x, x.new_zeros((len(x), columns - weight.columns))], 1)
        program = programs.matvec(weight.type, 1 if route or count == 1 else 4, run > 0)
        grid = pieces(rows, program["ROWS"] * program.threads // 32), pieces(count, program["TOKENS"]), 1
        device.launch(program, "matvec", grid, weight.data, book, x, *rest)
        return out

    halves, factors = x.new_empty((len(x), padded(columns, 64)), dtype=torch.float16), x.new_empty(len(x))
    widths = weight.columns, halves.shape[1]
    device.launch(programs.stage(run), "stage_halves", (len(x), 1, 1), x, halves, factors, *widths)
    program = _tile(device, weight, count)
    grid = pieces(count, program["TOKENS"]) + max(0, experts - 1), pieces(rows, program.threads // 2), 1
    device.launch(program, "matmul", grid, weight.data, book, halves, factors, *rest)
    return out
