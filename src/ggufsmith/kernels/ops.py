"""The operations that layers are written over. Activations are float32 torch tensors, on the
backend's own device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.source import Layout

KEY_TILE = 48  # a CPU's attention gives the same bits after any multiple of so many hidden cells


@dataclass(frozen=True)
class Weight(Layout):
    """A matrix or a stack of experts. `data` is [matrices, rows, ...] in the backend's own form."""

    data: Tensor


@dataclass(frozen=True)
class Route:
    """Rows offsets[e] to offsets[e + 1] of a result come from expert e. Row i takes input row tokens[i],
    or row i where there are no `tokens`. For those who watch, `owners` say which token each row is of, and
    `shares` what it counts in that token's result. Without shares, the matrices are heads."""

    offsets: Tensor
    tokens: Tensor | None = None
    owners: Tensor | None = None
    shares: Tensor | None = None


@dataclass(frozen=True)
class Cache:
    """Keys or values of `size` each. `data` is [sequences, kv_heads, capacity, ...] in the backend's form."""

    type: BlockType
    size: int
    data: Tensor

    def holds(self, sequences: int, heads: int, length: int) -> bool:
        return self.data.shape[:2] == (sequences, heads) and length <= self.data.shape[2]

    def slots(self, first: int, count: int) -> "Cache":
        """Those of its sequences, in the same memory."""
        return replace(self, data=self.data[first : first + count])


# For each sequence of a batch: which of a cache's sequences it is, and the cell of its first token.
Places = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Scoring:
    """How a query scores a key, in this order: their product times `scale`; softcap * tanh(that /
    softcap); less its head's ALiBi slope times their distance; plus the `mask`, which is
    [sequences or 1, tokens, keys].

    A key is hidden where the mask is -inf, at a distance of `window` or more, and with `causal` after
    the query. A head's sink is one more score in the softmax, which has no value. A query that sees no
    key gives zeros. A `softcap` or `window` of 0 is none."""

    scale: float
    causal: bool = True
    window: int = 0
    softcap: float = 0.0
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    mask: Tensor | None = None


class Activation(IntEnum):
    SIGMOID = 0
    SILU = 1
    GELU = 2  # in its tanh form, as llama.cpp has it
    TANH = 3
    SOFTPLUS = 4


@dataclass(frozen=True)
class Recurrence:
    """Each head keeps a state [state size, head size]. At each token, in this order: the state is multiplied
    by exp(step * rate); it gains the outer product of key and value; and the query times it is the result.
    With `strengths`, the value is first replaced by strength * (value - key times state). `paces` multiply
    the step, for each row of the state.

    Runs of neighbouring heads share a group's query and key. Steps are positive and rates negative."""

    queries: Tensor  # [sequences, tokens, groups, state size]
    keys: Tensor
    values: Tensor  # [sequences, tokens, heads, head size]
    steps: Tensor  # [sequences, tokens, heads]
    rates: Tensor  # [heads, 1 or state size]
    strengths: Tensor | None = None  # as the steps
    paces: Tensor | None = None  # as the keys

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return len(self.keys), self.keys.shape[3], self.values.shape[2] * self.values.shape[3]


def activation_run(type: BlockType) -> int:
    """How many activations share a scale when llama.cpp rounds them for a weight of this type, or 0."""
    return 0 if not type.quantized else 256 if type.size == 256 else 32


class Ops(Protocol):
    name: str  # the value of --device
    round_activations: bool

    def place(self, x: Tensor) -> Tensor:
        """From the host to the backend's device. `.cpu()` brings it back."""

    def free_memory(self) -> int | None:
        """Of a GPU."""

    def load(self, layout: Layout, rows: Bytes, resident: bool = False) -> Weight:
        """A `resident` weight serves only `matmul`, many times. A backend may spend time and memory on
        rearranging it, and gives the same results."""

    def resident_bytes(self, layout: Layout) -> int:
        """The most that `load` keeps of a resident weight."""

    def dequantize(self, weight: Weight, picks: Tensor | None = None) -> Tensor:
        """All rows as [rows, columns], or the picked ones."""

    def matmul(self, weight: Weight, x: Tensor, route: Route | None = None) -> Tensor:
        """[tokens, columns] to [tokens, rows]."""

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor: ...

    def center(self, x: Tensor) -> Tensor:
        """Each row less its mean."""

    def activate(self, activation: Activation, x: Tensor) -> Tensor:
        """Of each value in [rows, columns]."""

    def scan(self, recurrence: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
        """The results, shaped as the values, and the last state. The one given is left as it is."""

    def rope(self, x: Tensor, turns: Tensor) -> Tensor:
        """Turns adjacent pairs of x [sequences, tokens, heads, size] by the cosines and sines in
        turns [tokens, size / 2, 2]."""

    def new_cache(self, type: BlockType, sequences: int, heads: int, capacity: int, size: int) -> Cache: ...

    def store(self, cache: Cache, x: Tensor, start: int) -> None:
        """Rounds x [sequences, tokens, kv_heads, size] into the cells from `start`."""

    def attention(self, q: Tensor, keys: Cache, values: Cache, start: int, scoring: Scoring) -> Tensor:
        """Of q [sequences, tokens, heads, size], at positions from `start`, over the cells up to the last
        of them. Those cells must be finite, even where hidden."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, keys: Cache, values: Cache, places: Places, scoring: Scoring
    ) -> Tensor:
        """`store` of k and of v, and then `attention`, for sequences that each have their own place."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def softmax(self, x: Tensor) -> Tensor:
        """Along each row."""

    def mix(self, x: Tensor, picks: Tensor, shares: Tensor) -> Tensor:
        """Row t is the sum over k of shares[t, k] * x[picks[t, k]]."""

    def cumsum(self, x: Tensor) -> Tensor:
        """Along each row."""

    def diagonal(self, x: Tensor) -> Tensor:
        """Each row as the diagonal of a matrix."""

    def add_squares(self, sums: Tensor, x: Tensor, route: Route | None = None) -> None:
        """Adds the squares of the rows that each matrix would meet to sums [matrices, columns]."""


def attend_in_turn(
    ops: Ops, q: Tensor, k: Tensor, v: Tensor, keys: Cache, values: Cache, places: Places, scoring: Scoring
) -> Tensor:
    """`Ops.attend`, with one launch for sequences that advance together, and otherwise one for each."""
    first, start = places[0]
    together = all(place == (first + index, start) for index, place in enumerate(places))
    count, results = len(places) if together else 1, []
    for index in range(0, len(places), count):
        (slot, start), rows = places[index], slice(index, index + count)
        own_keys, own_values = keys.slots(slot, count), values.slots(slot, count)
        ops.store(own_keys, k[rows], start)
        ops.store(own_values, v[rows], start)
        results.append(ops.attention(q[rows], own_keys, own_values, start, scoring))
    return results[0] if together else torch.cat(results)
