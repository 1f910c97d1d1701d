"""RMS and layer norms."""

from collections.abc import Callable

from torch import Tensor

from ggufsmith.formats.roles import Role
from ggufsmith.runtime.layers.loader import Loader


class Norm:
    """Over each run of as many values as its gain is long. A gain with several rows, or several of a given
    `run`, has one for each."""

    def __init__(
        self, load: Loader, role: Role, epsilon: float | None = None, *, centered: bool = False, run: int = 0
    ) -> None:
        self.ops, self.epsilon = load.ops, epsilon or load.stream.epsilon
        self.centered = centered or load.stream.centered
        gain, self.bias = load.floats(role), load.bias(role)
        gain = gain.view(-1, run) if run else gain
        self.gain = gain if gain.ndim == 1 else load.constant(gain.shape[-1])
        self.gains = None if gain.ndim == 1 else gain

    def __call__(self, x: Tensor) -> Tensor:
        runs = x.reshape(-1, len(self.gain))
        y = self.ops.rms_norm(self.ops.center(runs) if self.centered else runs, self.gain, self.epsilon)
        if self.gains is not None:
            y = y.view(-1, *self.gains.shape) * self.gains
        return (y if self.bias is None else y + self.bias).view(x.shape)


def optional_norm(
    load: Loader, role: Role | None, epsilon: float | None = None
) -> Callable[[Tensor], Tensor]:
    return Norm(load, role, epsilon) if role else lambda x: x


def plain_norm(load: Loader, size: int, epsilon: float | None = None) -> Callable[[Tensor], Tensor]:
    """An RMS norm without gains, over each run of so many values."""
    ones = load.constant(size)
    return lambda x: load.ops.rms_norm(x.reshape(-1, size), ones, epsilon or load.stream.epsilon).view(
        x.shape
    )
