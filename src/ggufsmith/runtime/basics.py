"""What every part of a layer is made of. Activations are [tokens, width], sequence after sequence."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.settings import Settings
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import Layout, WeightSource
from ggufsmith.kernels.codec import decode
from ggufsmith.kernels.ops import Ops, Route, Weight
from ggufsmith.runtime.cache import LayerCache

# Is shown every matmul's input: the weight's name, the input, and its route among the experts. It may
# return another input to take its place.
Observer = Callable[[str, Tensor, Route | None], Tensor | None]

# Is shown the rows that are looked up in a table: its name, the tokens, and their rows.
LookupObserver = Callable[[str, Tensor, Tensor], None]


@dataclass(frozen=True)
class Span:
    """A batch: `tokens` [sequences, count] on the host, from position `start` of a `context`."""

    tokens: Tensor
    start: int
    context: int

    @classmethod
    def whole(cls, tokens: Tensor) -> "Span":
        return cls(tokens, 0, tokens.shape[1])

    def split(self, x: Tensor, *sizes: int) -> Tensor:
        """As [sequences, count, *sizes]."""
        return x.reshape(*self.tokens.shape, *sizes)


@dataclass
class Visit:
    """One batch's pass through one step. `carried` is what goes along with the stream, for later layers."""

    span: Span
    cache: LayerCache
    carried: Tensor


Block = Callable[[Tensor, Visit], Tensor]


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

    def rows(self, name: str, start: int, stop: int) -> Weight:
        tensor = self.source.tensors[name]
        return self.ops.load(Layout((stop - start, tensor.columns), tensor.type), tensor.read(start, stop))

    def look_up(self, role: Role, ids: Tensor) -> Tensor:
        """Reads only the rows that it needs."""
        table = self.source.tensors[role.tensor()]
        distinct, index = np.unique(ids.flatten().numpy(), return_inverse=True)
        stored = np.concatenate([table.read(row, row + 1) for row in distinct.tolist()])
        weight = self.ops.load(Layout((len(stored), table.columns), table.type), stored)
        rows = self.ops.dequantize(weight, self.ops.place(torch.from_numpy(index)))
        if self.lookup_observer:
            self.lookup_observer(role.tensor(), ids.flatten(), rows)
        return rows


class Linear:
    def __init__(self, load: Loader, role: Role) -> None:
        self.ops, self.observer, self.name = load.ops, load.observer, load.name(role)
        tensor = load.source.tensors[self.name]
        self.weight, self.bias = load.ops.load(tensor, tensor.read_all()), load.bias(role)

    def __call__(self, x: Tensor, route: Route | None = None) -> Tensor:
        if self.observer and (other := self.observer(self.name, x, route)) is not None:
            x = other
        y = self.ops.matmul(self.weight, x, route)
        if self.bias is None:
            return y
        return y + (
            self.bias.repeat_interleave(route.offsets.diff(), 0, output_size=len(y)) if route else self.bias
        )


class Norm:
    """Over each run of as many values as its gain is long. A gain with several rows has one for each run."""

    def __init__(self, load: Loader, role: Role) -> None:
        self.ops, self.stream = load.ops, load.stream
        gain, self.bias = load.floats(role), load.bias(role)
        self.gain = gain if gain.ndim == 1 else load.constant(gain.shape[-1])
        self.gains = None if gain.ndim == 1 else gain

    def __call__(self, x: Tensor) -> Tensor:
        runs = x.reshape(-1, len(self.gain))
        y = self.ops.rms_norm(
            self.ops.center(runs) if self.stream.centered else runs, self.gain, self.stream.epsilon
        )
        if self.gains is not None:
            y = y.view(-1, *self.gains.shape) * self.gains
        return (y if self.bias is None else y + self.bias).view(x.shape)


def optional_norm(load: Loader, role: Role | None) -> Callable[[Tensor], Tensor]:
    return Norm(load, role) if role else lambda x: x


def times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
