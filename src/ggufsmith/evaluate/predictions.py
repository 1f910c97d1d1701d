"""What a model predicts at each scored token of some passages, in one pass."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ggufsmith.base.progress import progress
from ggufsmith.data.passages import Passage
from ggufsmith.evaluate.last_states import scored_batches, scored_states
from ggufsmith.evaluate.softmax import Softmax, head_rows
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.sweep import uneven_batches


class Predicted(NamedTuple):
    """For each scored token of one passage: its log-probability, and the likeliest token in its place."""

    log_probs: Tensor
    likeliest: Tensor


def predict(model: Model, passages: Sequence[Passage]) -> list[Predicted]:
    model.require_predictions()
    batches, scored = scored_batches(passages)
    states, rows = scored_states(model, batches, scored), head_rows(model.ops)
    sums = [Softmax(batch.tokens[mask], model.ops) for batch, mask in zip(batches, scored, strict=True)]
    with progress("Scoring", math.ceil(model.settings.vocabulary / rows)) as advance:
        for start, head in model.head_tiles(rows):
            for x, softmax in zip(states, sums, strict=True):
                softmax.add(start, model.require_finite(head(x)))
            advance(1)
    found: dict[int, Predicted] = {}
    members = uneven_batches([passage.tokens for passage in passages])[1]
    for indices, mask, softmax in zip(members, scored, sums, strict=True):
        figures = (torch.split(x, mask.sum(1).tolist()) for x in (-softmax.losses(), softmax.top_token))
        found |= dict(zip(indices, map(Predicted, *figures), strict=True))
    return [found[index] for index in range(len(passages))]
