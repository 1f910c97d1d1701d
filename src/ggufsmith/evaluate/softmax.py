"""An online softmax, over an output head that is read a slice of the vocabulary at a time."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from ggufsmith.kernels.devices import Download
from ggufsmith.runtime.model import Model


def head_rows(model: Model) -> int:
    """The number of the head's rows in one slice. A GPU's slice has up to 2^26 logits for a batch."""
    if not model.memory.on_gpu:
        return 2048
    return min(16384, (1 << 26) // model.batch_tokens)


class _Slice(NamedTuple):
    """What the device finds in the logits of the tokens from `start` to `stop`."""

    start: int
    stop: int
    statistics: Download  # [positions, 4], of `Ops.softmax_statistics`
    target_logits: Download  # [positions], which means nothing where the target is in another slice


class Softmax:
    """The softmax of a model's logits for one batch, with a running maximum and sum for each position.

    `targets` and all running values are [positions]. They are on the host, since Metal has no float64. Only
    asking for a result waits for the device.
    """

    def __init__(self, targets: Tensor, model: Model) -> None:
        self._targets = targets
        self._targets_on_device = model.ops.to_device(targets)
        self._model = model
        self._slices = deque[_Slice]()  # that are not yet in the running values
        self._target_logit = torch.zeros(len(targets))
        self._max = torch.full((len(targets),), -torch.inf, dtype=torch.float64)
        self._sum = torch.zeros_like(self._max)  # of exp(logit - max)
        self._weighted_sum = torch.zeros_like(self._max)  # of exp(logit - max) * (logit - other)
        self._top_token = torch.zeros_like(targets)

    def add(self, start: int, logits: Tensor, others: Tensor | None = None) -> None:
        """Takes the logits of the tokens from `start` on and, for `divergences`, another model's.

        logits, others: [positions, slice].
        """
        ops = self._model.ops
        width = logits.shape[1]
        columns = (self._targets_on_device - start).clamp(0, width - 1)
        target_logits = ops.download(logits.gather(1, columns[:, None])[:, 0])
        statistics = ops.download(ops.softmax_statistics(logits, others))
        self._slices.append(_Slice(start, start + width, statistics, target_logits))
        while self._slices and self._slices[0].statistics.is_ready:
            self._merge(self._slices.popleft())

    def _merge(self, part: _Slice) -> None:
        part_max, top_index, part_sum, part_weighted_sum = part.statistics.result().double().unbind(1)
        if not part_sum.isfinite().all():
            self._model.refuse_overflow()
        has_target = (self._targets >= part.start) & (self._targets < part.stop)
        self._target_logit = torch.where(has_target, part.target_logits.result(), self._target_logit)
        self._top_token = torch.where(part_max > self._max, part.start + top_index.long(), self._top_token)

        new_max = torch.maximum(self._max, part_max)
        rescale = (self._max - new_max).exp()
        part_scale = (part_max - new_max).exp()
        self._max = new_max
        self._sum = self._sum * rescale + part_sum * part_scale
        self._weighted_sum = self._weighted_sum * rescale + part_weighted_sum * part_scale

    def _merge_all(self) -> None:
        while self._slices:
            self._merge(self._slices.popleft())

    @property
    def top_token(self) -> Tensor:
        self._merge_all()
        return self._top_token

    def logsumexp(self) -> Tensor:
        self._merge_all()
        return self._max + self._sum.log()

    def losses(self) -> Tensor:
        """The negative log-likelihood of each target."""
        return self.logsumexp() - self._target_logit

    def divergences(self, other: "Softmax") -> Tensor:
        """KL(self || other) at each position. `add` must have been given the other's logits too."""
        log_ratio = other.logsumexp() - self.logsumexp()
        return self._weighted_sum / self._sum + log_ratio
