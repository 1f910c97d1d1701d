"""Cases on the KV cache: storing, and attention with each option."""

import gguf
import numpy as np
import torch
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.operands import AttentionParams, Cache
from ggufsmith.kernels.suite.case import Case, CaseInputs, Run
from ggufsmith.kernels.suite.weights import oracle_decode

# Half precision moves a score by about 2^-11 of its size, which here reaches 8.
_HALF_SCORES = 2**-8
_SEQUENCES = 2
OPTIONS = "window", "bidirectional", "softcap", "alibi", "sinks", "mask", "masks"


def _filled(
    given: CaseInputs, type: BlockType, heads: int, length: int, size: int, sequences: int = _SEQUENCES
) -> Cache:
    """A cache of random cells, stored in two steps, with three more cells that are not numbers."""
    cache = given.ops.new_cache(type, sequences, heads, length + 3, size)
    cache.data.fill_(255)
    x = given.normal(sequences, length, heads, size)
    if given.exact:  # the gguf package rounds them
        rows = gguf.quantize(
            x.float().transpose(1, 2).contiguous().numpy(), gguf.GGMLQuantizationType(type.id)
        )
        cache.data[:, :, :length] = torch.from_numpy(rows.view(np.uint8))
        return cache
    half = length // 2
    given.ops.store(cache, x[:, half:], half)
    if half:
        given.ops.store(cache, x[:, :half], 0)
    return cache


def store(type: BlockType, heads: int, length: int, size: int) -> Case:
    def prepare(given: CaseInputs) -> Run:
        def run() -> Tensor:
            cells = _filled(given, type, heads, length, size).data[:, :, :length].flatten(0, 2).cpu()
            return torch.tensor(oracle_decode(cells.contiguous().numpy(), type))

        return run

    return Case("store", type, f"{heads}x{length}x{size}", prepare)


def _mask(given: CaseInputs, count: int, tokens: int, keys: int) -> Tensor:
    """Adds noise, and hides scattered keys, a long run of them, and all from one query."""
    mask = given.on_host(count, tokens, keys)
    mask[mask < -0.5] = mask[-1, :, keys // 8 : keys * 3 // 4] = -torch.inf
    mask[0, 0] = -torch.inf if tokens > 1 else mask[0, 0]
    return given.put(mask)


def attention(
    type: BlockType,
    tokens: int,
    start: int,
    heads: tuple[int, int],
    sizes: tuple[int, int],
    *options: str,
    sequences: int = _SEQUENCES,
) -> Case:
    """`heads` are of queries and of keys, and `sizes` of keys and of values."""
    length = start + tokens

    def prepare(given: CaseInputs) -> Run:
        keys, values = (_filled(given, type, heads[1], length, size, sequences) for size in sizes)
        q = given.normal(sequences, tokens, heads[0], sizes[0])
        masks = sequences if "masks" in options else 1
        params = AttentionParams(
            2 * sizes[0] ** -0.5,
            causal="bidirectional" not in options,
            window=length * 2 // 3 + 1 if "window" in options else 0,
            softcap=3.0 if "softcap" in options else 0,
            slopes=given.put(torch.logspace(-0.5, -2.5, heads[0])) if "alibi" in options else None,
            sinks=given.normal(heads[0], spread=4) if "sinks" in options else None,
            mask=_mask(given, masks, tokens, length) if {"mask", "masks"} & set(options) else None,
        )
        return lambda: given.ops.attention(q, keys, values, start, params)

    shape = [f"{tokens}of{length}", f"heads{heads[0]}:{heads[1]}", f"size{sizes[0]}:{sizes[1]}", *options]
    return Case("attention", type, ",".join(shape), prepare, _HALF_SCORES)


def attend(type: BlockType, tokens: int, heads: tuple[int, int], size: int, *starts: tuple[int, int]) -> Case:
    """Two steps of sequences at those slots and starts, so that the second reads what the first stored."""
    length = max(start for _, start in starts) + 2 * tokens

    def prepare(given: CaseInputs) -> Run:
        keys, values = (_filled(given, type, heads[1], length, size) for _ in range(2))
        params = AttentionParams(2 * size**-0.5)

        def step(passed: int) -> Tensor:
            q, k, v = (given.normal(len(starts), tokens, count, size) for count in (*heads, heads[1]))
            moved = [(slot, start + passed) for slot, start in starts]
            return given.ops.attend(q, k, v, keys, values, moved, params)

        return lambda: torch.cat([step(0), step(tokens)])

    where = "+".join(f"{slot}at{start}" for slot, start in starts)
    return Case(
        "attend", type, f"{tokens}x{where},heads{heads[0]}:{heads[1]},size{size}", prepare, _HALF_SCORES
    )
