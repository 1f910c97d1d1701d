"""A model's last states at the positions that are scored. They stand for its logits, and are far smaller."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ggufsmith.cache.arrays import array_writer, is_whole
from ggufsmith.cache.snapshot import Snapshot, restore_parts, save_parts
from ggufsmith.data.passages import Passage
from ggufsmith.evaluate.overflow import overflow_observer
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States
from ggufsmith.runtime.sweep import Sweep, uneven_batches

_FILE = "states.npz"


def _mask(passages: list[Passage]) -> Tensor:
    mask = np.zeros((len(passages), len(passages[0].tokens)), bool)
    for row, passage in zip(mask, passages, strict=True):
        for run in passage.scored:
            row[run] = True
    return torch.from_numpy(mask)


def scored_batches(passages: Sequence[Passage]) -> tuple[list[TokenBatch], list[Tensor]]:
    """And which tokens of each are scored."""
    batches, members = uneven_batches([passage.tokens for passage in passages])
    return batches, [_mask([passages[index] for index in each]) for each in members]


def _only_scored(model: Model, states: States, scored: list[Tensor]) -> States:
    for index, mask in enumerate(scored):
        states[index] = states[index][model.ops.place(mask.flatten().nonzero()[:, 0] - 1)]
    return states


def scored_states(model: Model, batches: list[TokenBatch], scored: list[Tensor], memory: int) -> States:
    states = Sweep(model, batches, memory).finish("Evaluating", overflow_observer(model.source))
    return _only_scored(model, states, scored)


class OriginalStates:
    """Of each passage's original, but in the batches of the passages themselves."""

    def __init__(self, model: Model, passages: Sequence[Passage], memory: int) -> None:
        self._model, self._passages, self._memory = model, passages, memory
        self._originals = [passage.original or passage for passage in passages]
        self._batches, self._scored = scored_batches(self._originals)

    @cached_property
    def _run(self) -> Sweep:
        return Sweep(self._model, self._batches, self._memory)

    def _entry(self) -> AbstractContextManager[Path]:
        sides = (side for passage in self._passages for side in (passage, passage.original) if side)
        text = [(side.tokens.tolist(), repr(side.scored)) for side in sides]
        return self._model.cache_entry("reference", text, self._model.cache_type.name)

    def follow(self, leader: Model) -> None:
        """Goes along with the next pass over the same weights, so that they are read once for both."""

        def step(depth: int) -> None:
            if depth == self._run.done:
                self._run.step()
            if self._run.done == self._model.depth:
                leader.followers.remove(step)
                _ = self.cached

        with self._entry() as folder:
            if not is_whole(folder / _FILE):
                _ = self._run  # which embeds its pictures, before that pass shows its progress
                leader.followers.append(step)

    @cached_property
    def cached(self) -> States:
        """From the cache, where they are left."""
        with self._entry() as folder:
            if is_whole(path := folder / _FILE):
                restore_parts(path, {"states": (states := States(self._model.ops, self._memory))})
                return states
            states = self.compute(snapshot := Snapshot(folder, {"states": self._run}))
            with array_writer(path) as add:
                save_parts(add, {"states": states})
            snapshot.discard()
            return states

    def compute(self, snapshot: Snapshot | None = None) -> States:
        model, passages, scored = self._model, self._passages, self._scored
        states = _only_scored(model, self._run.finish("Running reference", None, snapshot), scored)
        if not any(passage.original for passage in passages):
            return states
        places: dict[int, tuple[int, slice]] = {}
        regrouped = States(model.ops, self._memory)
        for batch, members in enumerate(uneven_batches([each.tokens for each in self._originals])[1]):
            ends = scored[batch].sum(1).cumsum(0).tolist()
            places |= {
                i: (batch, slice(*rows)) for i, rows in zip(members, pairwise([0, *ends]), strict=True)
            }
        for members in uneven_batches([passage.tokens for passage in passages])[1]:
            regrouped.append(
                torch.cat([states[batch][rows] for batch, rows in map(places.__getitem__, members)])
            )
        return regrouped
