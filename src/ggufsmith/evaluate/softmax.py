"""An online softmax, over an output head that is read a slice of the vocabulary at a time."""

import torch
from torch import Tensor

from ggufsmith.kernels.ops import Ops


def head_rows(ops: Ops) -> int:
    """The number of the head's rows in one slice."""
    return 2048 if ops.name == "cpu" else 16384


class Softmax:
    """The softmax of one batch's logits, with a running maximum and sum for each position.

    `targets` and all running values are [positions]. They are on the host, since Metal has no float64.
    """

    def __init__(self, targets: Tensor, ops: Ops) -> None:
        self._targets = targets
        self._ops = ops
        self._target_logit = torch.zeros(len(targets))
        self._max = torch.full((len(targets),), -torch.inf)
        self._sum = torch.zeros(len(targets), dtype=torch.float64)  # of exp(logit - max)
        self._weighted_sum = torch.zeros_like(self._sum)  # of exp(logit - max) * value
        self.top_token = torch.zeros_like(targets)

    def add(self, start: int, logits: Tensor, values: Tensor | None = None) -> None:
        """Takes the logits of the tokens from `start` on, and sums any `values` under the softmax.

        logits, values: [positions, slice].
        """
        stop = start + logits.shape[1]
        in_slice = ((self._targets >= start) & (self._targets < stop)).nonzero()[:, 0]
        self._target_logit[in_slice] = logits[in_slice, self._targets[in_slice] - start].cpu()

        slice_max = logits.amax(1).cpu()
        has_new_max = (slice_max > self._max).nonzero()[:, 0]
        if len(has_new_max):
            self.top_token[has_new_max] = logits[has_new_max].argmax(1).cpu() + start

        new_max = torch.maximum(self._max, slice_max)
        rescale = (self._max.double() - new_max.double()).exp()
        exps = (logits - self._ops.to_device(new_max)[:, None]).clamp_(min=-80).exp_()
        self._max = new_max
        self._sum = self._sum * rescale + exps.sum(1).cpu()
        if values is not None:
            self._weighted_sum = self._weighted_sum * rescale + exps.mul_(values).sum(1).cpu()

    def logsumexp(self) -> Tensor:
        return self._max + self._sum.log()

    def losses(self) -> Tensor:
        """The negative log-likelihood of each target."""
        return self.logsumexp() - self._target_logit

    def divergences(self, other: "Softmax") -> Tensor:
        """KL(self || other) at each position. The `values` must have been these logits less the other's."""
        return self._weighted_sum / self._sum - self.logsumexp() + other.logsumexp()
