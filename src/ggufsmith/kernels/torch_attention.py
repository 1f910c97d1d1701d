"""Attention in torch: the KV cache's block types, SDPA, and an explicit form for what SDPA lacks."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ggufsmith.formats.blocks import F16, Q8_0, BlockType
from ggufsmith.kernels.operands import AttentionParams, Cache

_SCORES_AT_ONCE = 1 << 26
_BLOCK = 32


def _bytes(x: Tensor) -> Tensor:
    return x.contiguous().view(torch.uint8)


def encode_cells(x: Tensor, type: BlockType) -> Tensor:
    """Keys or values [..., size] as the bytes [..., row_bytes] of F32, F16, Q8_0 or Q4_0."""
    if not type.quantized:
        return _bytes(x.half() if type == F16 else x.float())
    blocks = torch.unflatten(x.float(), -1, (-1, _BLOCK))
    if type == Q8_0:
        scale = blocks.abs().amax(-1, keepdim=True) / 127
        scaled = blocks * torch.where(scale == 0, 0, 1 / scale)
        codes = _bytes((scaled + scaled.sign() / 2).to(torch.int8))  # halves go away from zero
    else:
        scale = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
        levels = (blocks * torch.where(scale == 0, 0, 1 / scale) + 8.5).clamp(max=15).to(torch.uint8)
        codes = levels[..., : _BLOCK // 2] + 16 * levels[..., _BLOCK // 2 :]
    return torch.cat([_bytes(scale.half()), codes], -1).flatten(-2)


def decode_cells(cache: Cache, stop: int) -> Tensor:
    """A cache's cells before `stop`, as floats [sequences, kv_heads, stop, size]."""
    data = cache.data[:, :, :stop]
    if data.is_floating_point():
        return data
    if not cache.type.quantized:
        return data.view(torch.float16 if cache.type == F16 else torch.float32)
    blocks = torch.unflatten(data, -1, (-1, cache.type.bytes))
    scale = blocks[..., :2].contiguous().view(torch.float16).float()
    codes = blocks[..., 2:]
    if cache.type == Q8_0:
        levels = codes.view(torch.int8).float()
    else:
        levels = torch.cat([codes % 16, codes // 16], -1).float() - 8
    return (levels * scale).flatten(-2)


def _hidden(distance: Tensor, params: AttentionParams) -> Tensor:
    """Which keys the window and causality hide, from each query's distance [tokens, keys] to each key."""
    hidden = (distance < 0) & params.causal
    return hidden | (distance.abs() >= params.window) if params.window else hidden


def _explicit(q: Tensor, k: Tensor, v: Tensor, distance: Tensor, params: AttentionParams) -> Tensor:
    """Attention with its matrix of scores. q, k and v are [sequences, heads, tokens or keys, size]."""
    scores = q @ k.mT * params.scale
    if params.softcap:
        scores = params.softcap * torch.tanh(scores / params.softcap)
    if params.slopes is not None:
        scores = scores - params.slopes[:, None, None] * distance.abs()
    if params.mask is not None:
        scores = scores + params.mask[:, None]
    scores = scores.masked_fill(_hidden(distance, params), -torch.inf)
    # The last column is the sink. Without sinks, it takes all of a query that sees no key.
    sinks = q.new_full(q.shape[1:2], -1e30) if params.sinks is None else params.sinks
    sink_column = sinks[:, None, None].expand(*scores.shape[:3], 1)
    probabilities = torch.cat([scores, sink_column], -1).softmax(-1)
    return probabilities[..., :-1] @ v


def attention(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, dtype: torch.dtype) -> Tensor:
    """Attention of the last tokens of each sequence. SDPA computes in `dtype`.

    q and the result are [sequences, heads, tokens, size]. k and v are [sequences, kv_heads, keys, size].
    """
    sequences, heads, tokens, _ = q.shape
    keys = k.shape[2]
    fits_sdpa = not params.softcap and all(x is None for x in (params.slopes, params.sinks, params.mask))
    if not fits_sdpa:
        dtype = q.dtype
    k = k.to(dtype)
    v = v.to(dtype)

    def sdpa(queries: Tensor, visible: Tensor | None = None, *, is_causal: bool = False) -> Tensor:
        scale = params.scale
        if dtype == torch.float16:  # queries that are scaled first stay further from its limit
            queries = queries * scale
            scale = 1
        return scaled_dot_product_attention(
            queries.to(dtype), k, v, visible, is_causal=is_causal, scale=scale, enable_gqa=k.shape[1] < heads
        ).to(q.dtype)

    step = max(1, _SCORES_AT_ONCE // (sequences * heads * keys))
    # For a backward pass, SDPA on MPS keeps all scores (pytorch#179294), as the explicit form does anywhere.
    recomputes = q.requires_grad and step < tokens and (q.is_mps or not fits_sdpa)
    is_within_window = not 0 < params.window < keys
    if fits_sdpa and is_within_window and (tokens in (1, keys) or not params.causal) and not recomputes:
        return sdpa(q, is_causal=params.causal and tokens > 1)

    # With a mask, CUDA's fused kernels take no grouped heads.
    k = k.repeat_interleave(heads // k.shape[1], 1)
    v = v.repeat_interleave(heads // v.shape[1], 1)
    positions = q.new_ones(keys, dtype=torch.int32).cumsum(0)

    def attend(queries: Tensor, rows: slice) -> Tensor:
        distance = positions[keys - tokens :][rows, None] - positions
        if fits_sdpa:
            return sdpa(queries, ~_hidden(distance, params))
        mask = None if params.mask is None else params.mask[:, rows]
        return _explicit(queries, k, v, distance, replace(params, mask=mask))

    run = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False) if recomputes else attend
    slices = (slice(start, start + step) for start in range(0, tokens, step))
    return torch.cat([run(q[:, :, rows], rows) for rows in slices], 2)
