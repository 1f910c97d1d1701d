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
    """For one passage, the log-probability and the top token at each scored position: [positions]."""

    log_probs: Tensor
    top_tokens: Tensor


def predict(model: Model, passages: Sequence[Passage]) -> list[Predicted]:
    """The model's predictions, in the order of the passages."""
    model.require_predictions()
    batches, masks = scored_batches(passages, model.batch_tokens)
    states = scored_states(model, batches, masks)
    slice_rows = head_rows(model)
    softmaxes = [Softmax(batch.tokens[mask], model) for batch, mask in zip(batches, masks, strict=True)]
    with progress(
        "Computing token probabilities", math.ceil(model.settings.vocabulary / slice_rows)
    ) as advance:
        for start, head in model.head_tiles(slice_rows):
            for x, softmax in zip(states, softmaxes, strict=True):  # x: [scored positions, hidden]
                softmax.add(start, head(x))
            advance(1)
    model.read_ahead()

    predicted: dict[int, Predicted] = {}
    _, members = uneven_batches([passage.tokens for passage in passages], model.batch_tokens)
    for indices, mask, softmax in zip(members, masks, softmaxes, strict=True):
        counts = mask.sum(1).tolist()
        log_probs = torch.split(-softmax.losses(), counts)
        top_tokens = torch.split(softmax.top_token, counts)
        for row, index in enumerate(indices):
            predicted[index] = Predicted(log_probs[row], top_tokens[row])
    return [predicted[index] for index in range(len(passages))]
