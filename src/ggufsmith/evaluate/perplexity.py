"""Perplexity and KL divergence. It keeps the models' last states, and reads their heads in slices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ggufsmith.base.progress import progress
from ggufsmith.data.passages import Passage
from ggufsmith.evaluate.last_states import OriginalStates, scored_batches, scored_states
from ggufsmith.evaluate.score import Score, summarize
from ggufsmith.evaluate.softmax import Softmax, head_rows
from ggufsmith.formats.logits_file import DEPTH, AppendLogits, LogitsFile
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States

_ROUND = 1 << 15  # positions that are scored on one reading of the heads
_MOST_LOGITS = 1 << 26  # in a round that a base file takes part in


class _Recorded:
    """The same for a base file's probabilities. As in llama.cpp, the rarest are left out of the sum."""

    def __init__(self, targets: Tensor, file: LogitsFile, first: int) -> None:
        self.targets, self.records = targets, file.read(first, len(targets))
        self.top_token = torch.tensor([codes.argmax() for codes in self.records["codes"]])
        self.total, self.weighted = torch.zeros(2, len(targets), dtype=torch.float64)

    def add(self, start: int, others: Tensor) -> None:
        logs = torch.from_numpy(LogitsFile.log_probs(self.records, start, start + others.shape[1])).double()
        shares = logs.exp().mul_(logs > -DEPTH)
        self.total += shares.sum(1)
        self.weighted += shares.mul_(logs.sub_(others.cpu())).sum(1)

    def losses(self) -> Tensor:
        codes = self.records["codes"][np.arange(len(self.targets)), self.targets.numpy()]
        return torch.from_numpy(self.records["floor"] + self.records["step"] * codes).neg()

    def divergences(self, other: Softmax) -> Tensor:
        return torch.addcmul(self.weighted, self.total, other.log_total())


@dataclass(frozen=True)
class _Part:
    """Some `rows` of a batch's scored positions, which are the `places` among all."""

    batch: int
    rows: slice
    places: slice


def _rounds(counts: Sequence[int], most: int) -> Iterator[list[_Part]]:
    parts: list[_Part] = []
    done = 0
    for batch, count in enumerate(counts):
        for start in range(0, count, most):
            size = min(most, count - start)
            if parts and done + size - parts[0].places.start > most:
                yield parts
                parts = []
            parts.append(_Part(batch, slice(start, start + size), slice(done, done + size)))
            done += size
    yield parts


def score(
    model: Model,
    reference: Model | LogitsFile | None,
    passages: Sequence[Passage],
    activations: str,
    save: AppendLogits | None = None,
    *,
    exact_states: States | None = None,
) -> Score:
    """`save` is given the model's logits, a few positions at a time. A reference model is run, unless
    its `exact_states` are given."""
    live = reference if isinstance(reference, Model) else None
    for runner in filter(None, (model, live)):
        runner.require_predictions()
    batches, scored = scored_batches(passages)
    counts = [int(mask.sum()) for mask in scored]
    states = scored_states(model, batches, scored)
    if live and exact_states is None:
        exact_states = OriginalStates(live, passages).compute()

    ops, vocabulary, most = model.ops, model.settings.vocabulary, _ROUND
    if save or isinstance(reference, LogitsFile):
        most = max(1, min(most, min(_MOST_LOGITS, model.memory.logits) // vocabulary))
    rows = head_rows(ops)
    figures = torch.empty(4 if reference else 1, sum(counts))

    def score_round(parts: list[_Part]) -> None:
        targets = [batches[part.batch].tokens[scored[part.batch]][part.rows] for part in parts]
        ours = [Softmax(tokens, ops) for tokens in targets]
        exact = [
            _Recorded(tokens, reference, part.places.start)
            if isinstance(reference, LogitsFile)
            else Softmax(tokens, ops)
            for part, tokens in zip(parts, targets, strict=True)
        ]
        kept = [torch.empty(len(tokens), vocabulary if save else 0) for tokens in targets]
        exact_heads = live and live.head_tiles(rows)
        for start, head in model.head_tiles(rows):
            exact_head = exact_heads and next(exact_heads)[1]
            for part, q, p, whole in zip(parts, ours, exact, kept, strict=True):
                logits = model.require_finite(head(states[part.batch][part.rows]))
                q.add(start, logits)
                if isinstance(p, _Recorded):
                    p.add(start, logits)
                elif live and exact_head and exact_states:
                    exact_logits = live.require_finite(exact_head(exact_states[part.batch][part.rows]))
                    p.add(start, exact_logits, exact_logits - logits)
                if save:
                    whole[:, start : start + rows] = logits.cpu()
                advance(len(logits))
        for part, q, p, whole in zip(parts, ours, exact, kept, strict=True):
            found = [p.losses(), p.divergences(q), p.top_token == q.top_token] if reference else []
            figures[:, part.places] = torch.stack([x.float() for x in (q.losses(), *found)])
            if save:
                save(whole.numpy())

    with progress("Scoring", math.ceil(vocabulary / rows) * sum(counts)) as advance:
        for parts in _rounds(counts, most):
            score_round(parts)
    return summarize(figures.numpy(), activations, ops.name)
