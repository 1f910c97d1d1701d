"""The operations that layers are written over. Activations are float32 torch tensors."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ggufsmith.base.inputs import Bytes
from ggufsmith.formats.source import Layout


@dataclass(frozen=True)
class Weight(Layout):
    """A matrix or a stack of experts. `data` is [matrices, rows, ...] in the backend's own form."""

    data: Tensor


@dataclass(frozen=True)
class Route:
    """Rows offsets[e] to offsets[e + 1] of a result come from expert e. Row i takes input row
    tokens[i], or row i where there are no `tokens`."""

    offsets: Tensor
    tokens: Tensor | None = None


class Ops(Protocol):
    def load(self, layout: Layout, rows: Bytes) -> Weight: ...

    def matmul(self, weight: Weight, x: Tensor, route: Route | None = None) -> Tensor:
        """[tokens, columns] to [tokens, rows]."""

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor: ...

    def rope(self, x: Tensor, turns: Tensor) -> Tensor:
        """Turns adjacent pairs of x [sequences, tokens, heads, size] by the cosines and sines in
        turns [tokens, size / 2, 2]."""

    def attention(self, q: Tensor, k: Tensor, v: Tensor, start: int, scale: float) -> Tensor:
        """Causal attention of q [sequences, tokens, heads, size], at positions from `start`, over
        k and v [sequences, kv_heads, capacity, size] in float16 or float32."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def softmax(self, x: Tensor) -> Tensor:
        """Along each row."""

    def mix(self, x: Tensor, picks: Tensor, shares: Tensor) -> Tensor:
        """Row t is the sum over k of shares[t, k] * x[picks[t, k]]."""

    def add_squares(self, sums: Tensor, x: Tensor, rows: Tensor | None = None) -> None:
        """Adds the squares of x's rows, or of the given ones, to each column's sum."""
