"""Rotary position embeddings (Su et al., arXiv 2104.09864) and ALiBi (Press et al., arXiv 2108.12409)."""

import math

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts.rope import Rope
from ggufsmith.base.arrays import Doubles, Floats
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.batch import Positions, TokenBatch
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.position_tables import at_positions


def cos_sin_of(angles: Doubles, magnitude: float = 1) -> Floats:
    """The table that RoPE multiplies by. angles: [tokens, pairs]; result: [tokens, pairs, 2]."""
    return np.asarray(np.stack([np.cos(angles), np.sin(angles)], -1) * magnitude, np.float32)


def _cos_sin_at(rope: Rope, freq_factors: bytes, positions: Positions, magnitude: float) -> Floats:
    """The table for positions [tokens, 1 or pairs]. The float32 `freq_factors` divide the frequencies."""
    frequencies = rope.frequencies() / (np.frombuffer(freq_factors, np.float32) if freq_factors else 1)
    return cos_sin_of(positions * frequencies, magnitude)


def _text_cos_sin(positions: Positions, rope: Rope, freq_factors: bytes) -> Floats:
    """The table for tokens of text, at positions [tokens]."""
    return _cos_sin_at(rope, freq_factors, positions[:, None], rope.magnitude)


def apply_rope(ops: Ops, x: Tensor, cos_sin: Tensor, *, neox: bool = False, offset: int = 0) -> Tensor:
    """Rotates pairs of each head's values, from the value at `offset` on.

    x: [sequences, tokens, heads, head_dim]; cos_sin: [tokens or sequences * tokens, pairs, 2]. The values of
    a pair are interleaved or, with `neox`, lie `pairs` apart.
    """
    rotary_dim = 2 * cos_sin.shape[1]
    heads = x.reshape(-1, len(cos_sin), *x.shape[2:])  # one long sequence, where each has its own positions
    if not neox and rotary_dim == x.shape[3]:
        return ops.rope(heads, cos_sin).view(x.shape)
    before, rotary, after = heads.tensor_split((offset, offset + rotary_dim), 3)
    if neox:
        x1, x2 = rotary.chunk(2, 3)
        cos, sin = cos_sin[:, None].unbind(-1)
        rotated = [x1 * cos - x2 * sin, x2 * cos + x1 * sin]
    else:
        rotated = [ops.rope(rotary, cos_sin)]
    return torch.cat([before, *rotated, after], 3).view(x.shape)


class RotaryEmbedding:
    """Applies a model's RoPE to x [sequences, tokens, heads, head_dim], from each head's `offset` on."""

    def __init__(self, load: Loader, rope: Rope, offset: int = 0) -> None:
        self.ops = load.ops
        self.rope = rope
        self.offset = offset
        self.freq_factors = {role: load.array(load.name(role)).tobytes() for role in rope.tables}

    def __call__(self, x: Tensor, batch: TokenBatch) -> Tensor:
        if self.rope.sections and batch.has_images:
            return self.at(x, batch.grid_positions.reshape(-1, 3), batch.context)
        cos_sin = at_positions(self.ops.device, batch, _text_cos_sin, self.rope, self._factors(batch.context))
        return apply_rope(self.ops, x, cos_sin, neox=self.rope.neox, offset=self.offset)

    def at(self, x: Tensor, positions: Positions, context: int) -> Tensor:
        """Rotates by given positions: [tokens], or [tokens, 3] for M-RoPE."""
        by_pair = positions[:, None] if positions.ndim == 1 else positions[:, self.rope.axes()]
        return self._apply(x, _cos_sin_at(self.rope, self._factors(context), by_pair, self.rope.magnitude))

    def shift(self, x: Tensor, distances: Positions, context: int) -> Tensor:
        """Moves heads that have RoPE already by distances [tokens]. Their magnitude stays."""
        return self._apply(x, _cos_sin_at(self.rope, self._factors(context), distances.reshape(-1, 1), 1))

    def _factors(self, context: int) -> bytes:
        """The frequency factors for a run of that context length, if the model has any."""
        role = self.rope.table(context) if self.freq_factors else None
        return self.freq_factors[role] if role else b""

    def _apply(self, x: Tensor, table: Floats) -> Tensor:
        cos_sin = self.ops.to_device(torch.from_numpy(table))
        return apply_rope(self.ops, x, cos_sin, neox=self.rope.neox, offset=self.offset)


def no_rope(x: Tensor, batch: TokenBatch) -> Tensor:
    return x


def alibi_slopes(heads: int, max_bias: float) -> Tensor:
    """Each head's slope. A power of two of heads are evenly spaced in the exponent, and the rest between."""
    spaced = 1 << int(math.log2(heads))
    indices = [head + 1 if head < spaced else head - spaced + 0.5 for head in range(heads)]
    return torch.tensor([2 ** (-max_bias * index / spaced) for index in indices])
