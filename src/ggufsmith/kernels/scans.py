"""The recurrence of `Ops.scan` in plain, differentiable torch, a chunk of tokens at a time."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ggufsmith.kernels.ops import Recurrence


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, steps: Tensor, strengths: Tensor | None, rates: Tensor
) -> tuple[Tensor, Tensor]:
    """Heads come before tokens here. `state` is [sequences, heads, state size, head size]."""
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    seen = v.new_ones((v.shape[2], v.shape[2])).tril()
    # The sum of the steps after token j, up to token i. A difference of running sums would cancel.
    between = (steps[..., None] * seen.tril(-1)).cumsum(2)
    kept = (between[..., None] * rates[:, None, None]).exp() * seen[..., None]
    of_state = (steps.cumsum(2)[..., None] * rates[:, None]).exp()

    def against_keys(x: Tensor) -> Tensor:
        if rates.shape[1] == 1:
            return x @ k.mT * kept[..., 0]
        return (x[:, :, :, None] * k[:, :, None] * kept).sum(-1)

    if strengths is not None:  # what each token writes depends on what those before it wrote
        recalled, news = against_keys(k).tril(-1), v - (k * of_state) @ state
        v = torch.linalg.solve_triangular(
            strengths[..., None] * recalled, strengths[..., None] * news, upper=False, unitriangular=True
        )
    y = (q * of_state) @ state + against_keys(q) @ v
    return y, state * of_state[:, :, -1, :, None] + (k * kept[:, :, -1]).mT @ v


def scan_in_chunks(r: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
    """A backward pass computes each chunk again, so its intermediate values are not kept."""
    size, results = 64 if r.rates.shape[1] == 1 else 8, []
    state = state.view(*state.shape[:2], *r.values.shape[2:]).transpose(1, 2)
    for start in range(0, r.values.shape[1], size):
        given = r.queries, r.keys, r.values, r.steps, r.strengths
        inputs = [x if x is None else x[:, start : start + size].transpose(1, 2) for x in given]
        y, state = checkpoint(_chunk, state, *inputs, r.rates, use_reentrant=False, preserve_rng_state=False)
        results.append(y.transpose(1, 2))
    return torch.cat(results, 1), state.transpose(1, 2).flatten(2)
