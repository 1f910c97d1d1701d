"""Perplexity and KL divergence. The models' last hidden states are kept, and their heads read in slices."""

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


class _RecordedSoftmax:
    """The counterpart of `Softmax` for the probabilities in a KL base file, from its position `first` on.

    As in llama.cpp, the rarest tokens are left out of the sums. All running values are [positions].
    """

    def __init__(self, targets: Tensor, file: LogitsFile, first: int) -> None:
        self._targets = targets
        self._records = file.read(first, len(targets))
        self._sum = torch.zeros(len(targets), dtype=torch.float64)  # of p
        self._weighted_sum = torch.zeros_like(self._sum)  # of p * (ln p - the model's logit)
        self.top_token = torch.tensor([codes.argmax() for codes in self._records["codes"]])

    def add(self, start: int, model_logits: Tensor) -> None:
        """Takes the evaluated model's logits [positions, slice] of the tokens from `start` on."""
        stop = start + model_logits.shape[1]
        log_probs = torch.from_numpy(LogitsFile.log_probs(self._records, start, stop)).double()
        probs = log_probs.exp().mul_(log_probs > -DEPTH)
        self._sum += probs.sum(1)
        self._weighted_sum += probs.mul_(log_probs.sub_(model_logits.cpu())).sum(1)

    def losses(self) -> Tensor:
        """The negative log-likelihood of each target."""
        codes = self._records["codes"][np.arange(len(self._targets)), self._targets.numpy()]
        return torch.from_numpy(self._records["floor"] + self._records["step"] * codes).neg()

    def divergences(self, other: Softmax) -> Tensor:
        """KL(self || other) at each position."""
        return torch.addcmul(self._weighted_sum, self._sum, other.logsumexp())


@dataclass(frozen=True)
class _Part:
    """Some `rows` of a batch's scored positions. `positions` are their indices among those of all batches."""

    batch: int
    rows: slice
    positions: slice


def _rounds(counts: Sequence[int], most: int) -> Iterator[list[_Part]]:
    """Divides batches with those `counts` of scored positions into rounds of up to `most` positions."""
    parts: list[_Part] = []
    done = 0
    for batch, count in enumerate(counts):
        for start in range(0, count, most):
            size = min(most, count - start)
            if parts and done + size - parts[0].positions.start > most:
                yield parts
                parts = []
            parts.append(_Part(batch, slice(start, start + size), slice(done, done + size)))
            done += size
    yield parts


def _metrics(q: Softmax, p: Softmax | _RecordedSoftmax | None) -> Tensor:
    """The model's loss, and with a reference `p` its loss, the KL divergence and top-token agreement.

    Returns [1 or 4, positions].
    """
    rows = [q.losses()]
    if p is not None:
        rows += [p.losses(), p.divergences(q), p.top_token == q.top_token]
    return torch.stack([row.float() for row in rows])


def score(
    model: Model,
    reference: Model | LogitsFile | None,
    passages: Sequence[Passage],
    activations: str,
    save: AppendLogits | None = None,
    *,
    exact_states: States | None = None,
) -> Score:
    """The model's perplexity on the passages, and its KL divergence from any `reference`.

    `save` is given the model's logits, a few positions at a time. A reference model is run, unless its last
    hidden states are given as `exact_states`. Below, q is the model's distribution and p the reference's.
    """
    reference_model = reference if isinstance(reference, Model) else None
    model.require_predictions()
    if reference_model:
        reference_model.require_predictions()
    # A reference's states are grouped in its own batches, so the model takes the same.
    batches, masks = scored_batches(passages, (reference_model or model).batch_tokens)
    counts = [int(mask.sum()) for mask in masks]
    states = scored_states(model, batches, masks)
    if reference_model and exact_states is None:
        exact_states = OriginalStates(reference_model, passages).compute()

    vocabulary = model.settings.vocabulary
    slice_rows = head_rows(reference_model or model)
    round_size = _ROUND
    if save or isinstance(reference, LogitsFile):
        most_logits = min(_MOST_LOGITS, model.memory.logits)
        round_size = max(1, min(_ROUND, most_logits // vocabulary))
    metrics = torch.empty(4 if reference else 1, sum(counts))

    def reference_softmax(part: _Part, targets: Tensor) -> Softmax | _RecordedSoftmax | None:
        if isinstance(reference, LogitsFile):
            return _RecordedSoftmax(targets, reference, part.positions.start)
        return Softmax(targets, reference_model) if reference_model else None

    def score_round(parts: list[_Part]) -> None:
        targets = [batches[part.batch].tokens[masks[part.batch]][part.rows] for part in parts]
        qs = [Softmax(tokens, model) for tokens in targets]
        ps = [reference_softmax(part, tokens) for part, tokens in zip(parts, targets, strict=True)]
        all_logits = [torch.empty(len(tokens), vocabulary if save else 0) for tokens in targets]
        reference_heads = reference_model.head_tiles(slice_rows) if reference_model else None
        for start, head in model.head_tiles(slice_rows):
            reference_head = next(reference_heads)[1] if reference_heads else None
            for part, q, p, saved in zip(parts, qs, ps, all_logits, strict=True):
                x = states[part.batch][part.rows]  # [positions, hidden]
                logits = head(x)  # [positions, slice]
                q.add(start, logits)
                if isinstance(p, _RecordedSoftmax):
                    p.add(start, logits)
                elif p and reference_head and exact_states:
                    exact_x = exact_states[part.batch][part.rows]
                    p.add(start, reference_head(exact_x), logits)
                if save:
                    saved[:, start : start + slice_rows] = logits.cpu()
                advance(len(logits))
        for part, q, p, saved in zip(parts, qs, ps, all_logits, strict=True):
            metrics[:, part.positions] = _metrics(q, p)
            if save:
                save(saved.numpy())

    with progress(
        "Computing token probabilities", math.ceil(vocabulary / slice_rows) * sum(counts)
    ) as advance:
        for parts in _rounds(counts, round_size):
            score_round(parts)
    model.read_ahead()
    if reference_model:
        reference_model.read_ahead()
    return summarize(metrics.numpy(), activations, model.ops.name)
