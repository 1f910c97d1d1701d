"""What every part of a layer is made of. Activations are [tokens, width], sequence after sequence."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.hadamard_transform import HadamardTransform
from ggufsmith.arch.parts.base import Cells
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.settings import Settings
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.joined import JOINED
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Layout, WeightSource
from ggufsmith.formats.source import Tensor as Stored
from ggufsmith.kernels.codec import decode
from ggufsmith.kernels.ops import Cache, Ops, Route, Weight
from ggufsmith.kernels.paging import Paged
from ggufsmith.runtime.batch import Positions, TokenBatch
from ggufsmith.runtime.gallery import Gallery
from ggufsmith.runtime.scratch import Scratch

# Is shown every matmul's input: the weight's name, the input after any rotation, and its route among the
# experts.
Observer = Callable[[str, Tensor, Route | None], None]

# Is shown the rows that are looked up in a table: its name, the tokens, and their rows.
LookupObserver = Callable[[str, Tensor, Tensor], None]

# Is shown a layer's Attention, with its turned queries and keys.
ScoreObserver = Callable[[Any, Tensor, Tensor, TokenBatch], None]


@dataclass
class LayerCache:
    """One layer's share of a cache. `turn` moves keys [1, cells, heads, size] by those distances.
    `notes` are [slots, 1, cells, size]. `states` are by slot and name, and are replaced, never changed."""

    keys_and_values: tuple[Cache, Cache] | None = None
    turn: Callable[[Tensor, Positions, int], Tensor] | None = None
    notes: Tensor | None = None
    states: dict[int, dict[str, Tensor]] = field(default_factory=dict)


@dataclass
class ForwardContext:
    """One batch's pass through one sublayer. `carried` is what goes along with the stream, for later
    layers."""

    batch: TokenBatch
    cache: LayerCache | None
    carried: Tensor

    def noted(self, x: Tensor) -> list[Tensor]:
        """Keeps each token's row of x, and gives each sequence's rows so far."""
        new = self.batch.split(x, -1)
        if not self.cache or (notes := self.cache.notes) is None:
            return [*new]
        for cursor, rows in zip(self.batch.cursors, new, strict=True):
            notes[cursor.slot, 0, cursor.cell : cursor.cell + len(rows)] = rows
        return [notes[cursor.slot, 0, : cursor.cell + new.shape[1]] for cursor in self.batch.cursors]

    def recall(self, name: str, empty: Tensor) -> Tensor:
        """Each sequence's state of that name, or its row of `empty` if it has none."""
        if not self.cache:
            return empty
        states = (self.cache.states.get(cursor.slot, {}) for cursor in self.batch.cursors)
        return torch.stack([known.get(name, row) for known, row in zip(states, empty, strict=True)])

    def remember(self, name: str, states: Tensor) -> None:
        if self.cache:
            for cursor, state in zip(self.batch.cursors, states, strict=True):
                self.cache.states.setdefault(cursor.slot, {})[name] = state.clone()


Block = Callable[[Tensor, ForwardContext], Tensor]


@dataclass(frozen=True)
class Loader:
    """Loads the tensors of the layer that `settings` is at, or those outside the layers."""

    source: WeightSource
    settings: Settings
    stream: Stream
    ops: Ops
    cache_type: BlockType
    observer: Observer | None = None
    lookup_observer: LookupObserver | None = None
    resident: bool = False  # its matrices will meet enough batches to be worth packing
    score_observer: ScoreObserver | None = None
    page: int | None = None  # bytes: a larger stack of experts waits on disk
    gallery: Gallery | None = None
    loaded: MutableMapping[str, Weight] | None = None  # which the laps of a loop share
    rotations: Mapping[str, HadamardTransform[Tensor]] = field(default_factory=dict)

    def name(self, role: Role, suffix: str = "weight") -> str:
        return role.tensor(self.settings.layer, suffix)

    def has(self, role: Role, suffix: str = "weight") -> bool:
        return self.name(role, suffix) in self.source.tensors

    def floats(self, role: Role, suffix: str = "weight") -> Tensor:
        tensor = self.source.tensors[self.name(role, suffix)]
        return self.ops.place(torch.from_numpy(decode(tensor.read_all(), tensor.type).reshape(tensor.shape)))

    def bias(self, role: Role) -> Tensor | None:
        return self.floats(role, "bias") if self.has(role, "bias") else None

    def constant(self, size: int, value: float = 1) -> Tensor:
        return self.ops.place(torch.full((size,), float(value)))

    def rows(self, tensor: Stored, start: int, stop: int) -> Weight:
        layout = Layout((stop - start, tensor.columns), tensor.type)
        return self.ops.load(layout, tensor.read(start, stop), self.resident)

    def keys_and_values(self, cells: Cells, slots: int, capacity: int) -> tuple[Cache, Cache]:
        sizes, type = (cells.key_size, cells.value_size), self.cache_type
        cells.require_fit(type, self.source.label)
        keys, values = (self.ops.new_cache(type, slots, cells.heads, capacity, size) for size in sizes)
        return keys, values

    def whole(self, tensor: Stored) -> Weight:
        if self.page is not None and tensor.matrices > 1 and tensor.bytes > self.page:
            return self._paged(tensor, max(1, self.page * tensor.matrices // tensor.bytes))
        return self.ops.load(tensor, tensor.read_all(), self.resident)

    def _paged(self, tensor: Stored, matrices: int) -> Weight:
        """It is copied to scratch, since the source may have to decode or merge what it reads."""
        height, scratch = tensor.rows // tensor.matrices, Scratch()
        bounds = pairwise([*range(0, tensor.rows, matrices * height), tensor.rows])
        spilled = [scratch.spill(torch.from_numpy(tensor.read(*rows))) for rows in bounds]

        def load() -> Iterator[Weight]:
            for page in spilled:
                layout = Layout((page.shape[0] // height, height, tensor.columns), tensor.type)
                yield self.ops.load(layout, page.read().numpy())

        return Paged(tensor.shape, tensor.type, torch.empty(0), load)

    def _picked(self, table: Stored, ids: Tensor) -> Tensor:
        """Reads only the rows that it needs."""
        distinct, index = np.unique(ids.flatten().numpy(), return_inverse=True)
        stored = np.concatenate([table.read(row, row + 1) for row in distinct.tolist()])
        weight = self.ops.load(Layout((len(stored), table.columns), table.type), stored)
        return self.ops.dequantize(weight, self.ops.place(torch.from_numpy(index)))

    def pictures(self, batch: TokenBatch, branch: int = 0) -> Tensor:
        assert self.gallery
        return self.gallery.rows(batch.tokens, self.settings.hidden, branch)

    def embeddings(self, batch: TokenBatch) -> Tensor:
        """Before the model scales them. A picture's are as large as a root-scaled token's already."""
        rows = self.look_up(Role.EMBEDDING, batch.tokens)
        if not batch.has_pictures:
            return rows
        pictures = times(
            self.pictures(batch), 1 / self.stream.embedding_scale if self.stream.root_scaled else 1
        )
        return rows * self.ops.place((batch.tokens >= 0).float().view(-1, 1)) + pictures

    def look_up(self, role: Role, ids: Tensor) -> Tensor:
        """A picture's tokens take the first row."""
        ids = ids.clamp(min=0)
        rows = self._picked(self.source.tensors[name := self.name(role)], ids)
        for low in self.source.additions.get(name, ()):
            rows = rows + self.ops.matmul(self.whole(low.b), self._picked(low.a, ids)) * low.scale
        if self.lookup_observer:
            self.lookup_observer(name, ids.flatten(), rows)
        return self.rotations[name].inverse(rows) if name in self.rotations else rows


class Linear:
    """A matrix with its bias and adapters or, with `rows`, that range of its outputs. A matrix that is stored
    rotated gets a rotated input, and its adapters get the plain one."""

    def __init__(self, load: Loader, role: Role, rows: tuple[int, int] | None = None) -> None:
        def outputs(tensor: Stored) -> Weight:
            return load.rows(tensor, *rows) if rows else load.whole(tensor)

        self.ops, self.observer, self.name = load.ops, load.observer, load.name(role)
        loaded = {} if rows or load.loaded is None else load.loaded
        self.weight = loaded[self.name] = loaded.get(self.name) or outputs(load.source.tensors[self.name])
        self.rotation = load.rotations.get(self.name)
        bias = load.bias(role)
        self.bias = bias[slice(*rows)] if rows and bias is not None else bias
        additions = load.source.additions.get(self.name, ())
        self.additions = [(load.whole(low.a), outputs(low.b), low.scale) for low in additions]

    def __call__(self, x: Tensor, route: Route | None = None) -> Tensor:
        rotated = self.rotation(x) if self.rotation else x
        if self.observer:
            self.observer(self.name, rotated, route)
        y = self.ops.matmul(self.weight, rotated, route)
        for a, b, scale in self.additions:
            y = y + self.ops.matmul(b, self.ops.matmul(a, x, route), route and Route(route.offsets)) * scale
        if self.bias is None:
            return y
        return y + (
            self.bias.repeat_interleave(route.offsets.diff(), 0, output_size=len(y)) if route else self.bias
        )


class JoinableLinears:
    """Matrices with one input, which a GGUF holds apart or as the `joined` tensor. `heights` are theirs."""

    def __init__(self, load: Loader, joined: Role, heights: Sequence[int]) -> None:
        self.heights = heights
        self.joined = Linear(load, joined) if load.has(joined) else None
        self.parts = [] if self.joined else [Linear(load, role) for role in JOINED[joined]]

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        if self.joined:
            return self.joined(x).split_with_sizes(self.heights, 1)
        return [linear(x) for linear in self.parts]


class Norm:
    """Over each run of as many values as its gain is long. A gain with several rows, or several of a given
    `run`, has one for each."""

    def __init__(
        self, load: Loader, role: Role, epsilon: float | None = None, *, centered: bool = False, run: int = 0
    ) -> None:
        self.ops, self.epsilon = load.ops, epsilon or load.stream.epsilon
        self.centered = centered or load.stream.centered
        gain, self.bias = load.floats(role), load.bias(role)
        gain = gain.view(-1, run) if run else gain
        self.gain = gain if gain.ndim == 1 else load.constant(gain.shape[-1])
        self.gains = None if gain.ndim == 1 else gain

    def __call__(self, x: Tensor) -> Tensor:
        runs = x.reshape(-1, len(self.gain))
        y = self.ops.rms_norm(self.ops.center(runs) if self.centered else runs, self.gain, self.epsilon)
        if self.gains is not None:
            y = y.view(-1, *self.gains.shape) * self.gains
        return (y if self.bias is None else y + self.bias).view(x.shape)


def optional_norm(
    load: Loader, role: Role | None, epsilon: float | None = None
) -> Callable[[Tensor], Tensor]:
    return Norm(load, role, epsilon) if role else lambda x: x


def plain_norm(load: Loader, size: int, epsilon: float | None = None) -> Callable[[Tensor], Tensor]:
    """An RMS norm without gains, over each run of so many values."""
    ones = load.constant(size)
    return lambda x: load.ops.rms_norm(x.reshape(-1, size), ones, epsilon or load.stream.epsilon).view(
        x.shape
    )


def times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def best(scores: Tensor, count: int) -> Tensor:
    """The places of each row's highest, in an order that ties do not leave to chance."""
    return scores.sort(dim=-1, descending=True, stable=True)[1][..., :count]


def weighted_sum(ops: Ops, x: Tensor, weights: Tensor) -> Tensor:
    """Of each run of the rows of x, by weights [runs, rows in a run]."""
    return ops.mix(x, ops.place(torch.arange(len(x)).view(weights.shape)), weights)


def total(x: Tensor, axis: int) -> Tensor:
    """Along a short axis, in order."""
    first, *rest = x.unbind(axis)
    return sum(rest, first)


def root(x: Tensor) -> Tensor:
    """Of positive values. On a CPU, torch's own is not rounded in the same way by every processor."""
    return x.rsqrt().reciprocal()
