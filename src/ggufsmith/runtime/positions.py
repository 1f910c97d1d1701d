"""How attention learns of positions: by rotation, or by ALiBi's slopes."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts.rope import Rope
from ggufsmith.base.inputs import Floats
from ggufsmith.runtime.basics import Loader, Span


@lru_cache(maxsize=4)  # every layer asks for the same few
def _turns(rope: Rope, divisors: bytes, start: int, count: int) -> Floats:
    frequencies = rope.frequencies() / (np.frombuffer(divisors, np.float32) if divisors else 1)
    angles = np.arange(start, start + count)[:, None] * frequencies
    return np.asarray(np.stack([np.cos(angles), np.sin(angles)], -1) * rope.magnitude, np.float32)


class Rotation:
    def __init__(self, load: Loader, rope: Rope) -> None:
        self.ops, self.rope = load.ops, rope
        self.tables = {role: load.floats(role).cpu().numpy().tobytes() for role in rope.tables}

    def __call__(self, x: Tensor, span: Span) -> Tensor:
        """Turns the first values of each head of x [sequences, tokens, heads, size]."""
        size, role = self.rope.size, self.rope.table(span.context)
        table = _turns(self.rope, self.tables[role] if role else b"", span.start, x.shape[1])
        turns = self.ops.place(torch.from_numpy(table))
        if not self.rope.halves:
            turned = self.ops.rope(x[..., :size], turns)
            return turned if size == x.shape[3] else torch.cat([turned, x[..., size:]], 3)
        first, second, (cos, sin) = x[..., : size // 2], x[..., size // 2 : size], turns[:, None].unbind(-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., size:]], 3)


def alibi_slopes(heads: int, most: float) -> Tensor:
    """Evenly spaced in the exponent over a power of two of heads. Any further heads fall between those."""
    even = 1 << int(math.log2(heads))
    places = [head + 1 if head < even else head - even + 0.5 for head in range(heads)]
    return torch.tensor([2 ** (-most * place / even) for place in places])
