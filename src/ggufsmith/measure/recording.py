"""Passes text through a model a step at a time, and keeps what each matrix was applied to."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ggufsmith.base.progress import Advance, progress
from ggufsmith.data.chunks import Chunks
from ggufsmith.kernels.ops import Route
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States
from ggufsmith.runtime.sweep import PACKED_FROM, batches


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
class Stage:
    """Step `step` of layer `depth` or, with a `depth` of None, the head. `inputs` are in order of use."""

    depth: int | None
    step: int
    inputs: list[Inputs]


class _Recorder:
    def __init__(self, walk: "Walk") -> None:
        self._walk = walk
        self._by_name: dict[str, Inputs] = {}
        self._last: tuple[Tensor, Route | None, Inputs] | None = None
        self.found: list[Inputs] = []

    def __call__(self, name: str, x: Tensor, route: Route | None) -> None:
        if self._last and self._last[0] is x and self._last[1] is route:
            if name not in self._by_name:
                self._by_name[name] = self._last[2]
                self._last[2].names.append(name)
            return
        if name not in self._by_name:
            self._by_name[name] = Inputs([name], self._walk.keep([]), not route or route.tokens is not None)
            self.found.append(self._by_name[name])
        inputs = self._by_name[name]
        inputs.batches.append(x)
        if route and route.owners is not None:
            inputs.routings.append(Routing(route.offsets.tolist(), route.owners, route.shares))
        self._last = x, route, inputs

    def take(self) -> list[Inputs]:
        found, self.found, self._by_name, self._last = self.found, [], {}, None
        return found


class Walk:
    """While a stage is the current one, `stream` holds its results."""

    def __init__(self, model: Model, chunks: Chunks, memory: int) -> None:
        self.model, self._memory, self.context = model, memory, len(chunks[0])
        model.check_weights()
        self.spans = batches(torch.tensor(chunks))
        self.stream = self.keep(map(model.embed, self.spans))

    def keep(self, values: Iterable[Tensor]) -> States:
        states = States(self.model.ops, self._memory // 2)
        for x in values:
            states.append(x)
        return states

    def layers(self, title: str, first: int = 0) -> Iterator[Iterator[Stage]]:
        """The stages of each layer from the `first` on, and then of the head. A stage's inputs are dropped
        when the next is asked for."""
        count = self.model.settings.layers
        with progress(title, count + 1 - first) as advance:
            for depth in range(first, count + 1):
                yield self._layer(depth, advance) if depth < count else self._head()

    def _layer(self, depth: int, advance: Advance) -> Iterator[Stage]:
        model, recorder = self.model, _Recorder(self)
        steps = model.layer(depth, recorder, resident=len(self.spans) >= PACKED_FROM).steps
        for number, step in enumerate(steps):
            for index, span in enumerate(self.spans):
                self.stream[index] = model.require_finite(step(self.stream[index], span), depth)
            stage = Stage(depth, number, recorder.take())
            yield stage
            stage.inputs.clear()
            advance(1 / len(steps))

    def _head(self) -> Iterator[Stage]:
        if (model := self.model).head_name:
            normed = self.keep(model.require_finite(model.final_norm(x)) for x in self.stream)
            yield Stage(None, 0, [Inputs([model.head_name], normed)])
