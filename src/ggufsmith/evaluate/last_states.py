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
from ggufsmith.evaluate.overflow import overflow_hooks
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
        states[index] = states[index][model.ops.to_device(mask.flatten().nonzero()[:, 0] - 1)]
    return states


def scored_states(model: Model, batches: list[TokenBatch], scored: list[Tensor]) -> States:
    states = Sweep(model, batches).finish("Evaluating", overflow_hooks(model.source))
    return _only_scored(model, states, scored)


class OriginalStates:
    """Of each passage's original, but in the batches of the passages themselves."""

    def __init__(self, model: Model, passages: Sequence[Passage]) -> None:
        self._model = model
        self._passages = passages
        self._goes_along = False
        self._originals = [passage.original or passage for passage in passages]
        self._batches, self._scored = scored_batches(self._originals)

    @cached_property
    def _run(self) -> Sweep:
        return Sweep(self._model, self._batches)

    def _entry(self) -> AbstractContextManager[Path]:
        sides = (side for passage in self._passages for side in (passage, passage.original) if side)
        text = [(side.tokens.tolist(), repr(side.scored)) for side in sides]
        return self._model.cache_entry("reference", text, self._model.cache_type.name)

    def _new_states(self) -> States:
        memory = self._model.memory
        return States(self._model.ops, memory.last_states, memory.states_on_gpu)

    def begin(self) -> None:
        """Prepares for `advance`, unless the states are in the cache. That embeds any images."""
        with self._entry() as folder:
            self._goes_along = not is_whole(folder / _FILE)
        if self._goes_along:
            _ = self._run

    def advance(self, depths: range) -> None:
        """Runs those layers while another pass has them in memory, if they are the next ones."""
        if not self._goes_along or self._run.layers_done != depths.start:
            return
        for depth in depths:
            if depth < self._model.depth:
                self._run.step()
            else:
                _ = self.cached

    @cached_property
    def cached(self) -> States:
        """From the cache, where they are left."""
        with self._entry() as folder:
            if is_whole(path := folder / _FILE):
                states = self._new_states()
                restore_parts(path, {"states": states})
                return states
            states = self.compute(snapshot := Snapshot(folder, {"states": self._run}))
            with array_writer(path) as add:
                save_parts(add, {"states": states})
            snapshot.discard()
            return states

    def compute(self, snapshot: Snapshot | None = None) -> States:
        model, passages, scored = self._model, self._passages, self._scored
        states = _only_scored(model, self._run.finish("Running reference", snapshot=snapshot), scored)
        if not any(passage.original for passage in passages):
            return states
        places: dict[int, tuple[int, slice]] = {}
        regrouped = self._new_states()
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
