"""A transformer layer, written once over the Ops protocol. The stream x is [tokens, hidden]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ggufsmith.arch import parts
from ggufsmith.arch.family import Family
from ggufsmith.arch.settings import Settings
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import WeightSource
from ggufsmith.kernels.codec import decode
from ggufsmith.kernels.ops import Ops, Route, Scoring
from ggufsmith.runtime.cache import LayerCache

# Is shown every matmul's input: the weight's name, the input, and its route among the experts. It may
# return another input to take its place.
Observer = Callable[[str, Tensor, Route | None], Tensor | None]


@dataclass(frozen=True)
class Span:
    """Where a batch sits: `sequences` runs of equal length from position `start`, with their turns."""

    sequences: int
    start: int
    turns: Tensor
    cache_type: BlockType


@dataclass(frozen=True)
class Loader:
    """Loads the tensors of one layer, or those outside the layers."""

    source: WeightSource
    settings: Settings
    ops: Ops
    layer: int | None = None
    observer: Observer | None = None

    def has(self, role: Role, suffix: str = "weight") -> bool:
        return role.tensor(self.layer, suffix) in self.source.tensors

    def vector(self, role: Role, suffix: str = "weight") -> Tensor:
        tensor = self.source.tensors[role.tensor(self.layer, suffix)]
        return self.ops.place(torch.from_numpy(decode(tensor.read_all(), tensor.type)[0]))


class Linear:
    def __init__(self, load: Loader, role: Role) -> None:
        self.ops, self.observer, self.name = load.ops, load.observer, role.tensor(load.layer)
        tensor = load.source.tensors[self.name]
        self.weight = load.ops.load(tensor, tensor.read_all())
        self.bias = load.vector(role, "bias") if load.has(role, "bias") else None

    def __call__(self, x: Tensor, route: Route | None = None) -> Tensor:
        if self.observer and (other := self.observer(self.name, x, route)) is not None:
            x = other
        y = self.ops.matmul(self.weight, x, route)
        return y if self.bias is None else y + self.bias


class Norm:
    def __init__(self, load: Loader, role: Role) -> None:
        self.ops, self.gain, self.epsilon = load.ops, load.vector(role), load.settings.epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.gain, self.epsilon)


class Attention:
    def __init__(self, load: Loader) -> None:
        self.ops, self.settings = load.ops, load.settings
        self.q, self.k, self.v = (Linear(load, role) for role in (Role.ATTN_Q, Role.ATTN_K, Role.ATTN_V))
        self.output = Linear(load, Role.ATTN_OUTPUT)
        self.scoring = Scoring(load.settings.attention_scale)

    def __call__(self, x: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        heads = span.sequences, len(x) // span.sequences, -1, self.settings.head_size
        q = self.ops.rope(self.q(x).view(heads), span.turns)
        cache = cache or LayerCache(self.ops, self.settings, span.cache_type, *heads[:2])
        self.ops.store(cache.keys, self.ops.rope(self.k(x).view(heads), span.turns), span.start)
        self.ops.store(cache.values, self.v(x).view(heads), span.start)
        mixed = self.ops.attention(q, cache.keys, cache.values, span.start, self.scoring)
        return self.output(mixed.reshape(len(x), -1))


class Gated:
    def __init__(
        self, load: Loader, roles: tuple[Role, Role, Role] = (Role.FFN_GATE, Role.FFN_UP, Role.FFN_DOWN)
    ) -> None:
        self.ops = load.ops
        self.gate, self.up, self.down = (Linear(load, role) for role in roles)

    def __call__(self, x: Tensor, route: Route | None = None) -> Tensor:
        inner = self.ops.swiglu(self.gate(x, route), self.up(x, route))
        return self.down(inner, route and Route(route.offsets))


class Experts:
    def __init__(self, load: Loader) -> None:
        self.ops, self.settings = load.ops, load.settings
        self.router = Linear(load, Role.ROUTER)
        self.experts = Gated(load, (Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_DOWN))
        self.numbers = load.ops.place(torch.arange(load.settings.experts + 1))

    def __call__(self, x: Tensor) -> Tensor:
        used = self.settings.experts_used
        scores, ranked = self.router(x).sort(dim=-1, descending=True, stable=True)
        chosen, order = ranked[:, :used].flatten().sort(stable=True)  # each expert's tokens together
        offsets = torch.searchsorted(chosen, self.numbers)
        shares = self.ops.softmax(scores[:, :used])
        results = self.experts(x, Route(offsets, order // used, shares.flatten()[order]))
        return self.ops.mix(results, order.argsort().view(-1, used), shares)


_MIXERS = {parts.Attention: Attention}
_FEED_FORWARDS: dict[type, Callable[[Loader], Callable[[Tensor], Tensor]]] = {
    parts.Gated: Gated,
    parts.Experts: Experts,
}


class Layer:
    def __init__(self, family: Family, load: Loader) -> None:
        self.scale = load.settings.residual_scale
        self.mixer_norm, self.mixer = Norm(load, Role.ATTN_NORM), _MIXERS[type(family.mixer)](load)
        self.ffn_norm, self.ffn = Norm(load, Role.FFN_NORM), _FEED_FORWARDS[type(family.ffn)](load)

    def __call__(self, x: Tensor, span: Span, cache: LayerCache | None = None) -> Tensor:
        return self._feed_forward(self._mix(x, span, cache), span)

    @property
    def halves(self) -> tuple[Callable[[Tensor, Span], Tensor], ...]:
        """The steps that each add to the stream. The last matmul of a step makes what it adds."""
        return self._mix, self._feed_forward

    def _mix(self, x: Tensor, span: Span, cache: LayerCache | None = None) -> Tensor:
        return self._add(x, self.mixer(self.mixer_norm(x), span, cache))

    def _feed_forward(self, x: Tensor, span: Span) -> Tensor:
        return self._add(x, self.ffn(self.ffn_norm(x)))

    def _add(self, x: Tensor, change: Tensor) -> Tensor:
        return x + (change if self.scale == 1 else change * self.scale)
