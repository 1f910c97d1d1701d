"""A model's last states at the positions that are scored. They stand for its logits, and are far smaller."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ggufsmith.cache.arrays import array_writer, is_whole
from ggufsmith.data.passages import Passage
from ggufsmith.runtime.batch import TokenBatch
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States
from ggufsmith.runtime.sweep import sweep, uneven_batches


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


def scored_states(
    model: Model, batches: list[TokenBatch], scored: list[Tensor], memory: int, title: str
) -> States:
    states = sweep(model, batches, memory, title)
    for index, mask in enumerate(scored):
        states[index] = states[index][model.ops.place(mask.flatten().nonzero()[:, 0] - 1)]
    return states


def original_states(model: Model, passages: Sequence[Passage], memory: int) -> States:
    """Of each passage's original, but in the batches of the passages themselves."""
    originals = [passage.original or passage for passage in passages]
    batches, scored = scored_batches(originals)
    states = scored_states(model, batches, scored, memory, "Running reference")
    if not any(passage.original for passage in passages):
        return states
    places: dict[int, tuple[int, slice]] = {}
    regrouped = States(model.ops, memory)
    for batch, members in enumerate(uneven_batches([each.tokens for each in originals])[1]):
        ends = scored[batch].sum(1).cumsum(0).tolist()
        places |= {i: (batch, slice(*rows)) for i, rows in zip(members, pairwise([0, *ends]), strict=True)}
    for members in uneven_batches([passage.tokens for passage in passages])[1]:
        regrouped.append(torch.cat([states[batch][rows] for batch, rows in map(places.__getitem__, members)]))
    return regrouped


def reference_states(model: Model, passages: Sequence[Passage], memory: int) -> States:
    """From the cache, where they are left."""
    sides = (side for passage in passages for side in (passage, passage.original) if side)
    text = [(side.tokens.tolist(), repr(side.scored)) for side in sides]
    with model.cache_entry("reference", text, model.cache_type.name) as folder:
        if is_whole(path := folder / "states.npz"):
            states = States(model.ops, memory)
            with np.load(path) as saved:
                for index in range(len(saved)):
                    states.append(model.ops.place(torch.from_numpy(saved[str(index)])))
            return states
        states = original_states(model, passages, memory)
        with array_writer(path) as add:
            for index, x in enumerate(states):
                add(str(index), x.cpu().numpy())
        return states
