"""Passes text through a model a sublayer at a time, and keeps what each matrix was applied to."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ggufsmith.data.chunks import Chunks
from ggufsmith.kernels.ops import Route
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States
from ggufsmith.runtime.sweep import Sweep, even_batches

_MEMORY_PARTS = 16


@dataclass(frozen=True)
class Routing:
    """One batch. Expert e meets the tokens from offsets[e] to offsets[e + 1], which give it those shares.
    Heads are like experts that have no shares."""

    offsets: list[int]
    tokens: Tensor
    shares: Tensor | None


@dataclass
class Inputs:
    """What the matrices in `names` are all applied to, batch by batch. A row is a token or, unless
    `by_token`, one token's visit to one expert."""

    names: list[str]
    batches: States
    by_token: bool = True
    routings: list[Routing] = field(default_factory=list)

    @property
    def of_experts(self) -> bool:
        return bool(self.routings) and self.routings[0].shares is not None

    @property
    def matrices(self) -> int:
        return len(self.routings[0].offsets) - 1 if self.routings else 1


@dataclass(frozen=True)
class Captured:
    """Of sublayer `sublayer` of layer `depth` or, with a `depth` of None, of the head. `inputs` are in order
    of use."""

    depth: int | None
    sublayer: int
    inputs: list[Inputs]


class Capture(Sweep):
    """While a sublayer is the current one, `states` are its results."""

    def __init__(self, model: Model, chunks: Chunks, memory: int) -> None:
        model.check_weights()
        super().__init__(model, even_batches(torch.tensor(chunks)), memory, _MEMORY_PARTS)
        self.chunks = chunks
        self._found: dict[str, Inputs] = {}

    def layers(self, title: str, first: int = 0) -> Iterator[Iterator[Captured]]:
        """The sublayers of each layer from the `first` on, and then the head. One's inputs are dropped when
        the next is asked for."""
        count = self.model.settings.layers
        for depth in self.depths(title, range(first, count + 1)):
            yield self._layer(depth) if depth < count else self._head()

    def _record(self, name: str, x: Tensor, route: Route | None) -> None:
        if (leader := self.model.blueprint.input_of(name)) != name:
            if name not in self._found[leader].names:
                self._found[leader].names.append(name)
            return
        if name not in self._found:
            self._found[name] = Inputs([name], self.keep([]), not route or route.tokens is not None)
        self._found[name].batches.append(x)
        if route and route.owners is not None:
            shares = None if route.shares is None else route.shares.detach()
            self._found[name].routings.append(Routing(route.offsets.tolist(), route.owners, shares))

    def _layer(self, depth: int) -> Iterator[Captured]:
        sublayers = self.layer(depth, self._record).sublayers
        for number, sublayer in enumerate(sublayers):
            self.forward(sublayer, depth, 1 / len(sublayers))
            captured, self._found = Captured(depth, number, [*self._found.values()]), {}
            yield captured
            captured.inputs.clear()

    def _head(self) -> Iterator[Captured]:
        if name := self.model.head_name:
            yield Captured(None, 0, [Inputs([name], self.keep(self.normed()))])
