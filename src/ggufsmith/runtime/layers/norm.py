"""RMS and layer norms."""

from collections.abc import Callable

import torch
from torch import Tensor

from ggufsmith.formats.roles import Role
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.layers.functional import identity
from ggufsmith.runtime.layers.loader import Loader


class Norm:
    """An RMS norm or, if `centered`, a layer norm. It normalizes each group of `size` consecutive values.

    weight: [size] for all groups, or [groups, size] where each group has its own.
    """

    def __init__(
        self, ops: Ops, weight: Tensor, epsilon: float, bias: Tensor | None = None, *, centered: bool = False
    ) -> None:
        self.ops = ops
        self.weight = weight
        self.epsilon = epsilon
        self.bias = bias
        self.centered = centered
        self._kernel_weight = weight if weight.ndim == 1 else ops.to_device(torch.ones(weight.shape[-1]))

    def __call__(self, x: Tensor) -> Tensor:
        groups = x.reshape(-1, self.weight.shape[-1])
        if self.centered:
            groups = self.ops.center(groups)
        y = self.ops.rms_norm(groups, self._kernel_weight, self.epsilon)
        if self.weight.ndim > 1:
            y = y.view(-1, *self.weight.shape) * self.weight
        if self.bias is not None:
            y = y + self.bias
        return y.view(x.shape)


def load_norm(
    load: Loader, role: Role, epsilon: float | None = None, *, centered: bool = False, group_size: int = 0
) -> Norm:
    """The norm of that role, by default of the model's kind. `group_size` cuts its weight into groups."""
    weight = load.floats(role)
    if group_size:
        weight = weight.view(-1, group_size)
    epsilon = epsilon or load.stream.epsilon
    return Norm(load.ops, weight, epsilon, load.bias(role), centered=centered or load.stream.centered)


def optional_norm(
    load: Loader, role: Role | None, epsilon: float | None = None
) -> Callable[[Tensor], Tensor]:
    return load_norm(load, role, epsilon) if role else identity


def plain_norm(load: Loader, size: int, epsilon: float | None = None) -> Norm:
    """An RMS norm without a learned weight."""
    return Norm(load.ops, load.constant(size), epsilon or load.stream.epsilon)
