"""Perplexity and KL divergence by llama.cpp's method: only the second half of each chunk is scored."""

import math

import torch
from torch import Tensor

from ggufsmith.base.progress import progress
from ggufsmith.kernels.ops import Ops
from ggufsmith.measure.corpus import Chunks
from ggufsmith.measure.score import Score
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.states import States
from ggufsmith.runtime.sweep import batches, sweep

_HEAD_ROWS = 2048
_GPU_HEAD_ROWS = 16384


class _Softmax:
    """The softmax of one batch's logits, which arrive a slice of the vocabulary at a time. Its sums
    are on the host, since Metal has no float64."""

    def __init__(self, targets: Tensor, ops: Ops) -> None:
        self.targets, self.place = targets, ops.place
        self.target_logit = torch.zeros(len(targets))
        self.top = torch.full((len(targets),), -torch.inf)
        self.top_token = torch.zeros_like(targets)
        self.total = torch.zeros(len(targets), dtype=torch.float64)
        self.weighted = torch.zeros_like(self.total)

    def add(self, start: int, logits: Tensor, values: Tensor | None = None) -> None:
        """Also sums `values`, one for each logit, under the softmax."""
        inside = ((self.targets >= start) & (self.targets < start + logits.shape[1])).nonzero()[:, 0]
        self.target_logit[inside] = logits[inside, self.targets[inside] - start].cpu()
        best = logits.amax(1).cpu()
        raised = (best > self.top).nonzero()[:, 0]
        if len(raised):
            self.top_token[raised] = logits[raised].argmax(1).cpu() + start
        top = torch.maximum(self.top, best)
        fade = (self.top.double() - top.double()).exp()
        shares = (logits - self.place(top)[:, None]).clamp_(min=-80).exp_()
        self.top, self.total = top, self.total * fade + shares.sum(1).cpu()
        if values is not None:
            self.weighted = self.weighted * fade + shares.mul_(values).sum(1).cpu()

    def log_total(self) -> Tensor:
        return self.top + self.total.log()

    def losses(self) -> Tensor:
        return self.log_total() - self.target_logit


def _scored_states(model: Model, tokens: Tensor, memory: int, title: str) -> States:
    states, context = sweep(model, tokens, memory, title), tokens.shape[1]
    for index in range(len(states)):
        x = states[index]
        states[index] = x.view(-1, context, x.shape[1])[:, context // 2 : -1].flatten(0, 1).clone()
    return states


def _mean_and_error(values: Tensor) -> tuple[float, float]:
    error = math.sqrt(float(values.var(correction=0)) / max(1, len(values) - 1))
    return float(values.mean()), error


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def score(model: Model, reference: Model | None, chunks: Chunks, memory: int, activations: str) -> Score:
    """Keeps both models' last states, never their logits, and reads each head once, in slices."""
    model.require_head()
    tokens = torch.tensor(chunks)
    targets = [batch.tokens[:, tokens.shape[1] // 2 + 1 :].flatten() for batch in batches(tokens)]
    states = _scored_states(model, tokens, memory, "Evaluating")
    exact_states = reference and _scored_states(reference, tokens, memory, "Running reference")
    ours, exact = ([_Softmax(batch, model.ops) for batch in targets] for _ in range(2))

    device = model.ops.name
    rows = _HEAD_ROWS if device == "cpu" else _GPU_HEAD_ROWS
    exact_heads = reference and reference.head_tiles(rows)
    with progress("Scoring", math.ceil(model.settings.vocabulary / rows) * len(targets)) as advance:
        for start, head in model.head_tiles(rows):
            exact_head = exact_heads and next(exact_heads)[1]
            for index in range(len(targets)):
                logits = model.require_finite(head(states[index]))
                ours[index].add(start, logits)
                if reference and exact_head and exact_states:
                    exact_logits = reference.require_finite(exact_head(exact_states[index]))
                    exact[index].add(start, exact_logits, exact_logits - logits)
                advance(1)

    loss, loss_error = _mean_and_error(torch.cat([batch.losses() for batch in ours]))
    ppl, count = _perplexity(loss), sum(map(len, targets))
    if reference is None:
        return Score(ppl, ppl * loss_error, count, activations, device=device)
    pairs = list(zip(exact, ours, strict=True))
    # The sum of p (ln p - ln q), with each log-probability written as a logit less its log total.
    kld, kld_error = _mean_and_error(
        torch.cat([p.weighted / p.total - p.log_total() + q.log_total() for p, q in pairs])
    )
    same_top = sum(int((p.top_token == q.top_token).sum()) for p, q in pairs) / count
    exact_ppl = _perplexity(float(torch.cat([batch.losses() for batch in exact]).mean()))
    return Score(
        ppl, ppl * loss_error, count, activations, max(kld, 0.0), kld_error, same_top, exact_ppl, device
    )
