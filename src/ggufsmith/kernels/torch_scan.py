"""The scan of Mamba and of the delta rule in torch, a chunk of tokens at a time."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ggufsmith.kernels.operands import Recurrence

_CHUNK = 64
_CHUNK_WITH_DECAY_BY_ROW = 8  # whose decays take d_state times the memory


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor | None, A: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk's results [sequences, heads, tokens, head_dim], and the state after it.

    state: [sequences, heads, d_state, head_dim]. q and k: [sequences, groups, tokens, d_state].
    v: [sequences, heads, tokens, head_dim]. dt: [sequences, heads, tokens, 1 or d_state].
    """
    heads, tokens = v.shape[1:3]
    q = q.repeat_interleave(heads // q.shape[1], 1)
    k = k.repeat_interleave(heads // k.shape[1], 1)
    causal = v.new_ones((tokens, tokens)).tril()
    # The sum of dt after token j, up to token i. A difference of running sums would cancel.
    elapsed = (dt[:, :, :, None] * causal.tril(-1)[..., None]).cumsum(2)
    decay = (elapsed * A[:, None, None]).exp() * causal[..., None]
    state_decay = (dt.cumsum(2) * A[:, None]).exp()

    def against_keys(x: Tensor) -> Tensor:
        """[sequences, heads, tokens, tokens]: the decayed products of x with each earlier key."""
        if decay.shape[-1] == 1:
            return x @ k.mT * decay[..., 0]
        return (x[:, :, :, None] * k[:, :, None] * decay).sum(-1)

    if beta is not None:  # what each token writes depends on what those before it wrote
        recalled = against_keys(k).tril(-1)
        residual = v - (k * state_decay) @ state
        v = torch.linalg.solve_triangular(
            beta[..., None] * recalled, beta[..., None] * residual, upper=False, unitriangular=True
        )
    y = (q * state_decay) @ state + against_keys(q) @ v
    next_state = state * state_decay[:, :, -1, :, None] + (k * decay[:, :, -1]).mT @ v
    return y, next_state


def scan_in_chunks(recurrence: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
    """As `Ops.scan`. A backward pass computes each chunk again, so its intermediate values are not kept."""
    _, tokens, heads, head_dim = recurrence.values.shape
    dt = recurrence.dt[..., None]
    if recurrence.g is not None:
        dt = dt * recurrence.g.repeat_interleave(heads // recurrence.g.shape[2], 2)
    size = _CHUNK if recurrence.A.shape[1] == dt.shape[3] == 1 else _CHUNK_WITH_DECAY_BY_ROW
    by_token = recurrence.queries, recurrence.keys, recurrence.values, dt, recurrence.beta

    state = state.view(*state.shape[:2], heads, head_dim).transpose(1, 2)
    results = []
    for start in range(0, tokens, size):
        chunk = [None if x is None else x[:, start : start + size].transpose(1, 2) for x in by_token]
        y, state = checkpoint(
            _chunk, state, *chunk, recurrence.A, use_reentrant=False, preserve_rng_state=False
        )
        results.append(y.transpose(1, 2))
    return torch.cat(results, 1), state.transpose(1, 2).flatten(2)
