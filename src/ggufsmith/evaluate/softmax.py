"""A softmax over a head that is read in slices."""

import torch
from torch import Tensor

from ggufsmith.kernels.ops import Ops


def head_rows(ops: Ops) -> int:
    """In one slice."""
    return 2048 if ops.name == "cpu" else 16384


class Softmax:
    """The softmax of one batch's logits, which arrive a slice of the vocabulary at a time. Its sums
    are on the host, since Metal has no float64."""

    def __init__(self, targets: Tensor, ops: Ops) -> None:
        self.targets, self.place = targets, ops.to_device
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

    def divergences(self, other: "Softmax") -> Tensor:
        """The sum of p (ln p - ln q), where `values` were these logits less the other's."""
        return self.weighted / self.total - self.log_total() + other.log_total()
