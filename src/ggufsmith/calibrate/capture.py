"""Passes text through a model a sublayer at a time, and keeps what each matrix was applied to."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.calibrate.coarse import coarse_tensors
from ggufsmith.calibrate.scores import score_hessians
from ggufsmith.calibrate.visits import Visits, batch_visits
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import Q5_0, Q5_K
from ggufsmith.formats.roles import layer_of
from ggufsmith.kernels.ops import Route
from ggufsmith.runtime.attention import Attention
from ggufsmith.runtime.backend import Backend
from ggufsmith.runtime.basics import Observer
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.layers import Layer
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States
from ggufsmith.runtime.sweep import Sweep, even_batches

_MEMORY_PARTS = 16


@dataclass
class Inputs:
    """What the matrices in `names` are all applied to, batch by batch. A row is a token or, unless
    `by_token`, one token's visit to one expert. `scores` are by name, as calibrate/scores.py gives them."""

    names: list[str]
    batches: States
    by_token: bool = True
    matrices: int = 1
    of_experts: bool = False
    tables: list[NDArray[Any]] = field(default_factory=list)
    scores: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def visits(self) -> Visits:
        return Visits.of(self.tables, self.matrices)


@dataclass(frozen=True)
class Captured:
    """Of sublayer `sublayer` of layer `depth` or, with a `depth` of None, of the head. `inputs` are in order
    of use."""

    depth: int | None
    sublayer: int
    inputs: list[Inputs]


def stretches(model: Model) -> list[range]:
    """The depths, in runs after which no layer comes again. The last is the head's, which the prediction
    layers follow."""
    loop, starts = model.stream.loop, [*range(model.depth + 2)]
    if loop:
        del starts[loop.start + 1 : loop.start + loop.count * (loop.end - loop.start)]
    return [range(*bounds) for bounds in pairwise(starts)]


class Capture(Sweep):
    """While a sublayer is the current one, `states` are its results. Unless it is `exact`, the text passes
    through coarse matrices. They have the most bits that AVX2 multiplies at its full speed."""

    def __init__(self, model: Model, backend: Backend, chunks: Chunks, *, exact: bool = False) -> None:
        batches = even_batches(torch.tensor(chunks))
        coarse = None if exact else coarse_tensors(model.source, backend, Q5_K, Q5_0)
        super().__init__(model, batches, backend.memory, _MEMORY_PARTS, instead=coarse, checks=True)
        self.chunks, self.algebra = chunks, backend.algebra
        self._found: dict[str, Inputs] = {}
        self._looping = 1  # the layers whose inputs are kept at once

    def layer(self, depth: int, observer: Observer | None = None) -> Layer:
        scores = self._record_scores if observer else None
        return self.model.layer(depth, observer, self.instead, resident=self.packs, score_observer=scores)

    def layers(self, title: str, first: int = 0) -> Iterator[Iterator[Captured]]:
        """The sublayers of each of the `stretches` from the `first` on. One's inputs are dropped when the
        next is asked for."""
        runs = stretches(self.model)[first:]
        depths = self.depths(title, [depth for run in runs for depth in run])
        for at, depth in enumerate(depths):
            self._looping = len(runs[at])
            run = chain([depth], islice(depths, len(runs[at]) - 1))
            if depth < self.model.depth:
                yield self._layers(run)
            else:
                yield chain(self._head(), self._layers(self.model.blueprint.predicting, 0))
        self.model.reader.hold()

    def _record(self, name: str, x: Tensor, route: Route | None) -> None:
        if (leader := self.model.blueprint.input_of(name)) != name:
            if name not in self._found[leader].names:
                self._found[leader].names.append(name)
            return
        if name not in self._found:
            inputs = self._found[name] = Inputs(
                [name], self.keep([], self._looping), not route or route.tokens is not None
            )
            if route and route.owners is not None:
                inputs.matrices, inputs.of_experts = len(route.offsets) - 1, route.shares is not None
        self._add(self._found[name], x, route)

    def _add(self, inputs: Inputs, x: Tensor, route: Route | None) -> None:
        inputs.tables.append(batch_visits(len(inputs.batches), len(x), route, len(self.chunks[0])))
        inputs.batches.append(x)

    def _record_scores(self, attention: Attention, q: Tensor, k: Tensor, batch: TokenBatch) -> None:
        for name, blocks in score_hessians(self.algebra, attention, q.detach(), k.detach(), batch).items():
            sums = self._found[self.model.blueprint.input_of(name)].scores
            sums[name] = sums[name] + blocks if name in sums else blocks

    def _layers(self, depths: Iterable[int], share: float = 1) -> Iterator[Captured]:
        """Each is that `share` of a step of progress. One that loops gathers the inputs of all its laps."""
        for depth in depths:
            sublayers, blueprint = self.layer(depth, self._record).sublayers, self.model.blueprint
            layer = blueprint.order[depth].layer
            for number, sublayer in enumerate(sublayers):
                self.forward(sublayer, depth, share / len(sublayers))
                is_whole = not blueprint.recurs(depth) and (
                    self._looping == 1 or number == len(sublayers) - 1
                )
                own = [name for name in self._found if is_whole and layer_of(name) in (layer, None)]
                yield (captured := Captured(depth, number, [self._found.pop(name) for name in own]))
                captured.inputs.clear()

    def _head(self) -> Iterator[Captured]:
        if name := self.model.used_head:
            inputs = Inputs([name], self.keep([]))
            for x in self.normed():
                self._add(inputs, self.model.head_input(x), None)
            yield Captured(None, 0, [inputs])
