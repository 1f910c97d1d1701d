"""Chooses and launches the kernels of attention and of the KV cache."""

import torch
from torch import Tensor

from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.blocks import F16
from ggufsmith.kernels.gpu import programs
from ggufsmith.kernels.gpu.device import KernelDevice, Limits
from ggufsmith.kernels.operands import AttentionParams, Cache, DeviceStarts

_EVERY_KEY = 1 << 30
_WARPS_FOR_EACH_PROCESSOR = 8
_LEAST_SPLIT = 128  # keys
_MOST_METAL_SCORES = 1 << 28  # as in the largest race. torch may hold them all in memory there.
_SDPA_HEAD_SIZES = 64, 128, 256
_SDPA_LENGTH_UNIT = 128  # cuDNN makes a plan for each new shape, which a text of any length would not repay


def suits_sdpa(device: KernelDevice, q: Tensor, keys: Cache, values: Cache, params: AttentionParams) -> bool:
    """Whether SDPA's fused kernels take the attention of whole sequences, with no mask and no copy."""
    sequences, tokens, heads, _ = q.shape
    if device.name != "cuda" and sequences * heads * tokens**2 > _MOST_METAL_SCORES:
        return False
    has_options = params.softcap or any(x is not None for x in (params.slopes, params.sinks, params.mask))
    return (
        not has_options
        and not 0 < params.window < tokens
        and keys.type == F16
        and keys.size == values.size
        and keys.size in _SDPA_HEAD_SIZES
        and tokens % _SDPA_LENGTH_UNIT == 0
    )


def _tile(limits: Limits, count: int, heads: int, key_size: int, extras: bool) -> tuple[int, int]:
    """The warps of a block and the strips of a warp, for `count` queries on each of `heads` KV heads."""
    few, many, most = programs.ATTENTION_TILES
    if count <= 16:
        return few
    plenty = count // 128 * heads >= 2 * limits.processors
    return most if plenty and programs.two_strips_fit(limits, key_size, extras) else many


def _visible_tiles(mask: Tensor, group: int, queries: int, keys: int) -> Tensor:
    """[masks, blocks of queries, tiles of keys]: 0 where the mask hides all of it."""

    def any_of_each(x: Tensor, size: int) -> Tensor:
        x = torch.cat([x, x.new_zeros((*x.shape[:2], -x.shape[2] % size))], 2).contiguous()
        return x.view(*x.shape[:2], -1, size).any(3).transpose(1, 2)

    by_query = any_of_each(mask > -torch.inf, keys).transpose(1, 2).repeat_interleave(group, 1)
    return any_of_each(by_query.transpose(1, 2), queries).to(torch.uint8).contiguous()


def _start_arguments(
    start: int | DeviceStarts,
) -> tuple[tuple[Tensor | None, Tensor | None], tuple[int, int]]:
    """A kernel's `slots` and `starts`, and its `common_start` and `scattered`."""
    if isinstance(start, DeviceStarts):
        return (start.slots, start.starts), (0, 1)
    return (None, None), (start, 0)


def store(device: KernelDevice, cache: Cache, x: Tensor, start: int | DeviceStarts) -> None:
    """As `Ops.store`, at one start for all sequences or at each one's own slot and start."""
    sequences, tokens, heads, size = x.shape
    start_buffers, start_scalars = _start_arguments(start)
    arguments = x, *start_buffers, cache.data, tokens, heads, size, cache.data.shape[2], *start_scalars
    program = programs.store(cache.type)
    grid = sequences * tokens, cdiv(heads * size // cache.type.size, program.threads), 1
    device.launch(program, "store", grid, *arguments)


def attention(
    device: KernelDevice,
    q: Tensor,
    keys: Cache,
    values: Cache,
    start: int | DeviceStarts,
    params: AttentionParams,
) -> Tensor:
    """As `Ops.attention`, at one start for all sequences or at each one's own slot and start."""
    sequences, tokens, heads, _ = q.shape
    longest = start.longest if isinstance(start, DeviceStarts) else start + tokens
    start_buffers, start_scalars = _start_arguments(start)
    kv_heads, capacity = keys.data.shape[1:3]
    mask = None if params.mask is None else params.mask.contiguous()
    slopes = None if params.slopes is None else params.slopes.contiguous()
    sinks = None if params.sinks is None else params.sinks.contiguous()
    extras = mask is not None or slopes is not None or params.softcap != 0
    count = tokens * heads // kv_heads  # queries for each KV head
    warps, strips = _tile(device.limits, count, sequences * kv_heads, keys.size, extras)
    program = programs.attention(keys.type, device.limits, keys.size, values.size, warps, strips, extras)
    columns = sequences * kv_heads * cdiv(values.size, program["PANEL"])
    blocks = cdiv(count, 16 * warps * strips)

    # Where the queries alone would leave processors idle, the keys are split among them too.
    window = params.window or _EVERY_KEY
    wanted = _WARPS_FOR_EACH_PROCESSOR * device.limits.processors // (columns * blocks * warps)
    kv_splits = max(1, min(wanted, min(longest, window) // _LEAST_SPLIT, programs.MERGE.threads))
    results = q.new_empty((kv_splits, sequences, tokens, heads, values.size))
    softmax_statistics = q.new_empty((kv_splits, sequences, tokens, heads, 2)) if kv_splits > 1 else None

    visible = None
    if mask is not None:
        visible = _visible_tiles(mask, heads // kv_heads, 16 * warps * strips, program["KEYS"])
    device.launch(
        program,
        "attention",
        (columns, blocks, kv_splits),
        *(
            q,
            keys.data,
            values.data,
            mask,
            visible,
            slopes,
            sinks,
            *start_buffers,
            results,
            softmax_statistics,
        ),
        *(sequences, tokens, heads, kv_heads, capacity, *start_scalars),
        *(window, 1 if params.causal else window),
        *(0 if mask is None else len(mask), int(slopes is not None), int(sinks is not None), kv_splits),
        *(float(params.scale), float(params.softcap)),
    )
    if kv_splits == 1:
        return results[0]
    out = q.new_empty(results.shape[1:])
    rows = sequences * tokens * heads
    device.launch(
        programs.MERGE, "merge", (rows, 1, 1), results, softmax_statistics, out, rows, values.size, kv_splits
    )
    return out
