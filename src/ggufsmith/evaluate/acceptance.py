"""Measures how often a target accepts a drafter's token."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ggufsmith.data.passages import Passage
from ggufsmith.evaluate.drafts import Acceptance
from ggufsmith.evaluate.last_states import scored_batches
from ggufsmith.evaluate.score import mean_and_error
from ggufsmith.evaluate.softmax import Softmax, head_rows
from ggufsmith.formats.source import WeightSource
from ggufsmith.runtime.drafters import draft_states, load_drafter, run_target, select_rows
from ggufsmith.runtime.model import Head, Model


def _top_tokens(target: Model, states: Iterable[Tensor], tiles: Iterable[tuple[int, Head]]) -> Tensor:
    """The most likely token for each row of all batches' states."""
    kept = list(states)
    softmaxes = [Softmax(torch.zeros(len(x), dtype=torch.int64), target) for x in kept]
    for start, head in tiles:
        for x, softmax in zip(kept, softmaxes, strict=True):
            softmax.add(start, head(x))
    return torch.cat([softmax.top_token for softmax in softmaxes]).cpu()


def acceptance(
    target: Model, source: WeightSource, original: WeightSource | None, passages: Sequence[Passage]
) -> Acceptance | None:
    """The acceptance of a drafter and of its `original`, on the same states of the target.

    A draft is made for each scored token of the passages. Without any to draft, the result is None.
    """
    batches, scored = scored_batches(passages, target.batch_tokens)
    anchors = [mask.roll(-1, 1) for mask in scored]
    for mask in anchors:
        mask[:, [0, -1]] = False  # the target has no state before the first, and no token after the last
    batches = [batch for batch, mask in zip(batches, anchors, strict=True) if mask.any()]
    anchors = [mask for mask in anchors if mask.any()]
    if not batches:
        return None

    drafters = [load_drafter(each, target) for each in (source, original) if each]
    depths = sorted({depth for drafter in drafters for depth in drafter.depths})
    streams = run_target(target, batches, depths, "Running the target model")
    rows = head_rows(target)
    last = zip(streams[target.depth], anchors, strict=True)
    normed = (target.final_norm(select_rows(x, mask, target)) for x, mask in last)
    wanted = _top_tokens(target, normed, target.head_tiles(rows))
    drafts = [
        _top_tokens(target, draft_states(drafter, batches, streams, anchors), drafter.head_tiles(rows))
        for drafter in drafters
    ]

    accepted = (drafts[0] == wanted).double().numpy()
    found = Acceptance(len(wanted), *mean_and_error(accepted))
    if not original:
        return found
    by_original = (drafts[1] == wanted).double().numpy()
    _, difference_error = mean_and_error(accepted - by_original)
    return replace(
        found,
        reference_rate=float(by_original.mean()),
        difference_error=difference_error,
        same_draft=float((drafts[0] == drafts[1]).double().mean()),
    )
