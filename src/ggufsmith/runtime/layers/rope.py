"""How attention learns of positions: by rotation, or by ALiBi's slopes."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts.rope import Rope
from ggufsmith.base.arrays import Floats
from ggufsmith.runtime.batch import Positions, TokenBatch
from ggufsmith.runtime.layers.loader import Loader


def _turns(rope: Rope, divisors: bytes, positions: Positions, magnitude: float) -> Floats:
    """`positions` are [tokens, 1 or pairs]."""
    angles = positions * (rope.frequencies() / (np.frombuffer(divisors, np.float32) if divisors else 1))
    return np.asarray(np.stack([np.cos(angles), np.sin(angles)], -1) * magnitude, np.float32)


@lru_cache(maxsize=4)  # every layer asks for the same few
def _turns_from(rope: Rope, divisors: bytes, starts: tuple[int, ...], count: int) -> Floats:
    return _turns(rope, divisors, np.add.outer(starts, np.arange(count)).reshape(-1, 1), rope.magnitude)


class Rotation:
    """Turns each head of x [sequences, tokens, heads, size], from its value number `first` on."""

    def __init__(self, load: Loader, rope: Rope, first: int = 0) -> None:
        self.ops, self.rope, self.first = load.ops, rope, first
        self.tables = {role: load.floats(role).cpu().numpy().tobytes() for role in rope.tables}

    def _divisors(self, context: int) -> bytes:
        return self.tables[role] if self.tables and (role := self.rope.table(context)) else b""

    def __call__(self, x: Tensor, batch: TokenBatch) -> Tensor:
        if self.rope.sections and batch.has_images:
            return self.at(x, batch.grid_positions.reshape(-1, 3), batch.context)
        return self._turned(
            x, _turns_from(self.rope, self._divisors(batch.context), batch.starts, x.shape[1])
        )

    def at(self, x: Tensor, positions: Positions, context: int) -> Tensor:
        """By positions of [tokens], or of [tokens, 3] on a grid."""
        each = positions[:, None] if positions.ndim == 1 else positions[:, self.rope.axes()]
        return self._turned(x, _turns(self.rope, self._divisors(context), each, self.rope.magnitude))

    def move(self, keys: Tensor, distances: Positions, context: int) -> Tensor:
        """Keys that are turned already."""
        return self._turned(keys, _turns(self.rope, self._divisors(context), distances.reshape(-1, 1), 1))

    def _turned(self, x: Tensor, table: Floats) -> Tensor:
        size, turns = self.rope.size, self.ops.to_device(torch.from_numpy(table))
        heads = x.reshape(-1, len(table), *x.shape[2:])  # one long sequence, where each has its own positions
        if not self.rope.neox and size == x.shape[3]:
            return self.ops.rope(heads, turns).view(x.shape)
        before, middle, after = heads.tensor_split((self.first, self.first + size), 3)
        if self.rope.neox:
            (first, second), (cos, sin) = middle.chunk(2, 3), turns[:, None].unbind(-1)
            turned = [first * cos - second * sin, second * cos + first * sin]
        else:
            turned = [self.ops.rope(middle, turns)]
        return torch.cat([before, *turned, after], 3).view(x.shape)


def alibi_slopes(heads: int, most: float) -> Tensor:
    """Evenly spaced in the exponent over a power of two of heads. Any further heads fall between those."""
    even = 1 << int(math.log2(heads))
    places = [head + 1 if head < even else head - even + 0.5 for head in range(heads)]
    return torch.tensor([2 ** (-most * place / even) for place in places])
