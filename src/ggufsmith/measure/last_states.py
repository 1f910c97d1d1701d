"""A model's last states at the positions that are scored. They stand for its logits, and are far smaller."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ggufsmith.formats.array_file import array_writer, is_whole
from ggufsmith.measure.caching import model_entry
from ggufsmith.measure.passages import Passage
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.span import Span
from ggufsmith.runtime.states import States
from ggufsmith.runtime.sweep import sweep, uneven_batches


def _mask(passages: list[Passage]) -> Tensor:
    mask = np.zeros((len(passages), len(passages[0].tokens)), bool)
    for row, passage in zip(mask, passages, strict=True):
        for run in passage.scored:
            row[run] = True
    return torch.from_numpy(mask)


def scored_batches(passages: Sequence[Passage]) -> tuple[list[Span], list[Tensor]]:
    """And which tokens of each are scored."""
    spans, members = uneven_batches([passage.tokens for passage in passages])
    return spans, [_mask([passages[index] for index in batch]) for batch in members]


def scored_states(model: Model, spans: list[Span], scored: list[Tensor], memory: int, title: str) -> States:
    states = sweep(model, spans, memory, title)
    for index, mask in enumerate(scored):
        states[index] = states[index][model.ops.place(mask.flatten().nonzero()[:, 0] - 1)]
    return states


def reference_states(model: Model, passages: Sequence[Passage], memory: int) -> States:
    """From the cache, where they are left."""
    spans, scored = scored_batches(passages)
    text = [(passage.tokens.tolist(), repr(passage.scored)) for passage in passages]
    with model_entry("reference", model, text, model.cache_type.name) as folder:
        if is_whole(path := folder / "states.npz"):
            states = States(model.ops, memory)
            with np.load(path) as saved:
                for index in range(len(spans)):
                    states.append(model.ops.place(torch.from_numpy(saved[str(index)])))
            return states
        states = scored_states(model, spans, scored, memory, "Running reference")
        with array_writer(path) as add:
            for index, x in enumerate(states):
                add(str(index), x.cpu().numpy())
        return states
