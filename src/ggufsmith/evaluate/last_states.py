"""A model's last hidden states at the scored positions. They stand for its logits, and are far smaller."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.records import key_of
from ggufsmith.cache.arrays import array_writer, is_whole
from ggufsmith.cache.snapshot import restore_parts, save_parts
from ggufsmith.data.passages import Passage
from ggufsmith.evaluate.overflow import run_watching_for_overflow
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.follower import Follower
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States
from ggufsmith.runtime.sweep import Sweep, last_states, uneven_batches

_FILE = "states.npz"
_TITLE = "Running the original model"


def _mask(passages: list[Passage]) -> Tensor:
    """Which tokens of one batch's passages are scored: [passages, tokens]."""
    mask = np.zeros((len(passages), len(passages[0].tokens)), bool)
    for row, passage in zip(mask, passages, strict=True):
        for span in passage.scored:
            row[span] = True
    return torch.from_numpy(mask)


def scored_batches(passages: Sequence[Passage], batch_tokens: int) -> tuple[list[TokenBatch], list[Tensor]]:
    """The passages in batches, and for each batch a mask [passages, tokens] of the scored tokens."""
    batches, members = uneven_batches([passage.tokens for passage in passages], batch_tokens)
    masks = [_mask([passages[index] for index in indices]) for indices in members]
    return batches, masks


def _only_scored(model: Model, batches: Iterable[Tensor], masks: list[Tensor]) -> States:
    """Keeps the states that predict a scored token, which are those of the position before it."""
    states = States(model.ops, model.memory.hidden_states, model.memory.states_on_gpu)
    for x, mask in zip(batches, masks, strict=True):
        positions = mask.flatten().nonzero()[:, 0] - 1
        states.append(x[model.ops.to_device(positions)])
    return states


def scored_states(model: Model, batches: list[TokenBatch], masks: list[Tensor]) -> States:
    """Runs the model, and gives each batch's last hidden states: [scored positions, hidden]."""
    states = run_watching_for_overflow(model, batches, "Running the model on the text", head_follows=True)
    return _only_scored(model, states, masks)


class OriginalStates:
    """The reference model's last hidden states, grouped in the batches of the passages.

    A passage that has an `original`, with other tokens for the reference, is run as that original.
    """

    def __init__(self, model: Model, passages: Sequence[Passage]) -> None:
        self._model = model
        self._passages = passages
        self._originals = [passage.original or passage for passage in passages]
        self._batches, self._masks = scored_batches(self._originals, model.batch_tokens)

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep(self._model, self._batches)

    @cached_property
    def _key(self) -> str:
        versions = (each for passage in self._passages for each in (passage, passage.original) if each)
        text = [(each.tokens.tolist(), repr(each.scored)) for each in versions]
        return key_of(self._model.key, text, self._model.cache_type.name, self._model.batch_tokens)

    def _cache_entry(self) -> AbstractContextManager[Path]:
        return self._model.cache_entry("reference", self._key)

    def _new_states(self) -> States:
        memory = self._model.memory
        return States(self._model.ops, memory.last_states, memory.states_on_gpu)

    def follower(self) -> Follower | None:
        """What computes the states along with another pass, unless the cache has them.

        Any images are embedded now.
        """
        with self._cache_entry() as folder:
            if is_whole(folder / _FILE):
                return None
        return Follower(f"reference-{self._key}", self._sweep, lambda: self.cached)

    @cached_property
    def cached(self) -> States:
        """The states from the cache. Any that the cache lacks are computed and stored."""
        with self._cache_entry() as folder:
            path = folder / _FILE
            if is_whole(path):
                states = self._new_states()
                restore_parts(path, {"states": states})
                return states
            snapshot = self._model.snapshot(folder, {"states": self._sweep})
            states = self._scored(self._sweep.finish(_TITLE, snapshot=snapshot, head_follows=True))
            with array_writer(path) as add:
                save_parts(add, {"states": states})
            snapshot.discard()
            return states

    def compute(self) -> States:
        """Runs the model without the cache, and gives each batch's states: [scored positions, hidden]."""
        return self._scored(last_states(self._model, self._batches, _TITLE, head_follows=True))

    def _scored(self, batches: Iterable[Tensor]) -> States:
        states = _only_scored(self._model, batches, self._masks)
        if any(passage.original for passage in self._passages):
            return self._regrouped(states)
        return states

    def _regrouped(self, states: States) -> States:
        """Moves the states from the originals' batches into those of the passages."""
        locations: dict[int, tuple[int, slice]] = {}  # a passage's batch, and its rows there
        batch_tokens = self._model.batch_tokens
        _, original_members = uneven_batches([original.tokens for original in self._originals], batch_tokens)
        for batch, indices in enumerate(original_members):
            ends = self._masks[batch].sum(1).cumsum(0).tolist()
            for index, (start, stop) in zip(indices, pairwise([0, *ends]), strict=True):
                locations[index] = batch, slice(start, stop)

        regrouped = self._new_states()
        _, members = uneven_batches([passage.tokens for passage in self._passages], batch_tokens)
        for indices in members:
            sources = [locations[index] for index in indices]
            regrouped.append(torch.cat([states[batch][rows] for batch, rows in sources]))
        return regrouped
