"""The values that the backend's operations take: weights, routes, KV caches and their parameters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from torch import Tensor

from ggufsmith.formats.blocks import NVFP4, BlockType
from ggufsmith.formats.source import Layout

KEY_TILE = 48  # a CPU's attention gives the same bits after any multiple of so many hidden cells


@dataclass(frozen=True)
class Weight(Layout):
    """A matrix or a stack of experts, loaded for matmul.

    `data` is its blocks: [matrices, rows, row_bytes].
    """

    data: Tensor


@dataclass(frozen=True)
class FloatWeight(Weight):
    """A weight for the vendor's BLAS.

    `data` is [matrices, rows, columns], and is multiplied by any `scale`.
    """

    scale: Tensor | None = None


@dataclass(frozen=True)
class PagedWeight(Weight):
    """A stack of experts that is too large for memory.

    It has no `data`, and `load` gives its pages in turn.
    """

    load: Callable[[], Iterator[Weight]]


def pages(weight: Weight) -> Iterator[tuple[int, Weight]]:
    """Each page of a weight, with the index of its first matrix. A weight that is not paged is one page."""
    first = 0
    for page in weight.load() if isinstance(weight, PagedWeight) else [weight]:
        yield first, page
        first += page.matrices


@dataclass(frozen=True)
class Route:
    """The assignment of tokens to the matrices of a stack.

    Rows offsets[e] to offsets[e + 1] of a result come from matrix e. Row i of the result takes input row
    input_rows[i], or row i if there are no `input_rows`.

    The other two fields are for calibration. `token_indices` says which token each row belongs to, and
    `weights` are the routing weights. Without them, the matrices are attention heads.
    """

    offsets: Tensor  # [matrices + 1]
    input_rows: Tensor | None = None  # [rows]
    token_indices: Tensor | None = None  # [rows]
    weights: Tensor | None = None  # [rows]
    # The copies that `replace` makes share this list, so a layer's matmuls wait for the offsets only once.
    _on_host: list[int] = field(default_factory=list, compare=False)

    @property
    def host_offsets(self) -> list[int]:
        """The offsets, for which it waits for the device."""
        if not self._on_host:
            self._on_host.extend(self.offsets.tolist())
        return self._on_host


@dataclass(frozen=True)
class Cache:
    """The keys or the values of one layer, of `size` values each.

    `data` is [sequences, kv_heads, capacity, row_bytes]. Under autograd it has floats in place of bytes.
    """

    type: BlockType
    size: int
    data: Tensor

    def holds(self, sequences: int, heads: int, length: int) -> bool:
        return self.data.shape[:2] == (sequences, heads) and length <= self.data.shape[2]

    def slots(self, first: int, count: int) -> "Cache":
        """A view of some of its sequences."""
        return replace(self, data=self.data[first : first + count])


# For each sequence of a batch: its slot in a cache, and the cell of its first token.
SlotStarts = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class DeviceStarts:
    """`SlotStarts` in a GPU's memory. No sequence will have more than `longest` cells.

    A sequence of one token whose start is -1 is padding: it stores nothing, and sees no key.
    """

    slots: Tensor  # [sequences]
    starts: Tensor  # [sequences]
    longest: int


def advance_together(starts: SlotStarts) -> bool:
    """Whether the sequences are in consecutive slots, and start at the same cell."""
    first_slot, first_start = starts[0]
    return all(pair == (first_slot + index, first_start) for index, pair in enumerate(starts))


@dataclass(frozen=True)
class AttentionParams:
    """How a query scores a key.

    In this order: their product times `scale`; softcap * tanh(score / softcap); less the head's ALiBi slope
    times their distance; plus the `mask`. A `softcap` or `window` of 0 is none.

    A key is hidden where the mask is -inf, at a distance of `window` or more, and with `causal` after the
    query. A head's sink is one more score in the softmax, and has no value. A query that sees no key gives
    zeros.
    """

    scale: float
    causal: bool = True
    window: int = 0
    softcap: float = 0.0
    slopes: Tensor | None = None  # [heads]
    sinks: Tensor | None = None  # [heads]
    mask: Tensor | None = None  # [sequences or 1, tokens, keys]


class Activation(IntEnum):
    SIGMOID = 0
    SILU = 1
    GELU = 2  # in its tanh form, as llama.cpp has it
    TANH = 3
    SOFTPLUS = 4


@dataclass(frozen=True)
class Recurrence:
    """The inputs of a state-space or delta-rule scan. Mamba's C and B are the queries and keys.

    Each head keeps a state [d_state, head_dim]. At each token, in this order: the state is multiplied by
    exp(dt * A); it gains the outer product of key and value; and the query times the state is the result.
    With `beta`, the value is first replaced by beta * (value - key times state). `g` multiplies dt, for each
    row of the state.

    Consecutive heads share a group's query and key. dt is positive, and A is negative.
    """

    queries: Tensor  # [sequences, tokens, groups, d_state]
    keys: Tensor  # [sequences, tokens, groups, d_state]
    values: Tensor  # [sequences, tokens, heads, head_dim]
    dt: Tensor  # [sequences, tokens, heads]
    A: Tensor  # [heads, 1 or d_state]
    beta: Tensor | None = None  # [sequences, tokens, heads]
    g: Tensor | None = None  # [sequences, tokens, groups, d_state]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """[sequences, d_state, heads * head_dim]"""
        return len(self.keys), self.keys.shape[3], self.values.shape[2] * self.values.shape[3]


def activation_block(type: BlockType) -> int:
    """How many activations share a scale when llama.cpp rounds them for a weight of this type, or 0.

    We round none for NVFP4, whose sub-scales are too large for integer sums.
    """
    if not type.quantized or type == NVFP4:
        return 0
    return 256 if type.size == 256 else 32
