"""Passes text through a model a sublayer at a time, and keeps what each matrix was applied to."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.calibrate.coarse import coarse_tensors
from ggufsmith.calibrate.scores import score_hessians
from ggufsmith.calibrate.visits import Visits, batch_visits
from ggufsmith.data.chunks import Chunks
from ggufsmith.formats.blocks import Q5_0, Q5_K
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


class Capture(Sweep):
    """While a sublayer is the current one, `states` are its results. Unless it is `exact`, the text passes
    through coarse matrices. They have the most bits that AVX2 multiplies at its full speed."""

    def __init__(self, model: Model, backend: Backend, chunks: Chunks, *, exact: bool = False) -> None:
        batches = even_batches(torch.tensor(chunks))
        coarse = None if exact else coarse_tensors(model.source, backend, Q5_K, Q5_0)
        super().__init__(model, batches, backend.memory, _MEMORY_PARTS, instead=coarse, checks=True)
        self.chunks, self.algebra = chunks, backend.algebra
        self._found: dict[str, Inputs] = {}

    def layer(self, depth: int, observer: Observer | None = None) -> Layer:
        scores = self._record_scores if observer else None
        return self.model.layer(depth, observer, self.instead, resident=self.packs, score_observer=scores)

    def layers(self, title: str, first: int = 0) -> Iterator[Iterator[Captured]]:
        """The sublayers of each layer from the `first` on, and then the head. One's inputs are dropped when
        the next is asked for."""
        count = self.model.settings.layers
        for depth in self.depths(title, range(first, count + 1)):
            yield self._layer(depth) if depth < count else self._head()
        self.model.reader.hold()

    def _record(self, name: str, x: Tensor, route: Route | None) -> None:
        if (leader := self.model.blueprint.input_of(name)) != name:
            if name not in self._found[leader].names:
                self._found[leader].names.append(name)
            return
        if name not in self._found:
            inputs = self._found[name] = Inputs([name], self.keep([]), not route or route.tokens is not None)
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

    def _layer(self, depth: int) -> Iterator[Captured]:
        sublayers = self.layer(depth, self._record).sublayers
        for number, sublayer in enumerate(sublayers):
            self.forward(sublayer, depth, 1 / len(sublayers))
            captured, self._found = Captured(depth, number, [*self._found.values()]), {}
            yield captured
            captured.inputs.clear()

    def _head(self) -> Iterator[Captured]:
        if name := self.model.used_head:
            inputs = Inputs([name], self.keep([]))
            for x in self.normed():
                self._add(inputs, x, None)
            yield Captured(None, 0, [inputs])
