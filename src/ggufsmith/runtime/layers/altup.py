"""AltUp and LAuReL.

Between layers, the stream is [tokens, streams * hidden], followed by any shared keys and values. Within a
layer, the active stream comes first, and the predictions of all streams are carried after it.
"""

import torch
from torch import Tensor

from ggufsmith.arch.parts import altup as parts
from ggufsmith.arch.parts.altup import STREAMS
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation
from ggufsmith.runtime.layers.context import ForwardContext, Module
from ggufsmith.runtime.layers.functional import row_sums, sqrt
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm

_LEAST_POWER = 1e-5


class _Projections:
    """A stack with a matrix for each stream but the first. Each result takes the first stream's magnitude."""

    def __init__(self, load: Loader, role: Role) -> None:
        self.ops = load.ops
        self.hidden = load.settings.hidden
        stack = load.source.tensors[role.tensor()]
        self.matrices = [
            load.rows(stack, top, top + self.hidden) for top in range(0, stack.rows, self.hidden)
        ]

    def _power(self, x: Tensor) -> Tensor:
        return row_sums(self.ops, x.square()) / self.hidden

    def project(self, first: Tensor, others: list[Tensor]) -> list[Tensor]:
        power = self._power(first) + 1e-30
        projected = map(self.ops.matmul, self.matrices, others)
        return [x * sqrt(power / self._power(x).clamp(min=_LEAST_POWER)) for x in projected]


class Widening(_Projections):
    def __init__(self, part: parts.Widening, load: Loader) -> None:
        super().__init__(load, Role.ALTUP_PROJECTION)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return torch.cat([x, *self.project(x, [x] * (STREAMS - 1))], 1)


class Narrowing(_Projections):
    def __init__(self, part: parts.Narrowing, load: Loader) -> None:
        super().__init__(load, Role.ALTUP_UNEMBEDDING)

    def __call__(self, stream: Tensor, context: ForwardContext) -> Tensor:
        first, *others = (x.contiguous() for x in stream[:, : STREAMS * self.hidden].chunk(STREAMS, 1))
        return sum(self.project(first, others), first) / STREAMS


class _Coefficients:
    """Coefficients for each token, from what the router makes of the active stream."""

    def __init__(self, load: Loader, role: Role) -> None:
        self.ops = load.ops
        self.norm = load_norm(load, Role.ALTUP_ROUTER_NORM)
        self.router = load.whole(load.source.tensors[load.name(Role.ALTUP_ROUTER)])
        self.linear = Linear(load, role)

    def __call__(self, active: Tensor) -> Tensor:
        logits = self.ops.matmul(self.router, self.norm(active) / active.shape[1])
        return self.linear(self.ops.activate(Activation.TANH, logits))


class Prediction:
    def __init__(self, part: parts.Prediction, load: Loader) -> None:
        self.hidden = load.settings.hidden
        self.coefficients = _Coefficients(load, Role.ALTUP_PREDICTION)

    def __call__(self, stream: Tensor, context: ForwardContext) -> Tensor:
        streams, shared_kv = stream.tensor_split([STREAMS * self.hidden], 1)
        x = streams.reshape(len(stream), STREAMS, -1)
        coefficients = self.coefficients(x[:, 0]).view(-1, STREAMS, STREAMS)  # [tokens, to, from]
        predictions = x
        for source in range(STREAMS):
            predictions = predictions + coefficients[:, :, source, None] * x[:, None, source]
        return torch.cat([predictions[:, 0], predictions.flatten(1), shared_kv], 1)


class Correction:
    def __init__(self, part: parts.Correction, load: Loader, inner: Module) -> None:
        self.hidden = load.settings.hidden
        self.coefficients = _Coefficients(load, Role.ALTUP_CORRECTION)
        self.scale = load.floats(Role.ALTUP_SCALE)
        self.inner = inner

    def __call__(self, stream: Tensor, context: ForwardContext) -> Tensor:
        active, carried, shared_kv = stream.tensor_split([self.hidden, (1 + STREAMS) * self.hidden], 1)
        predictions = carried.reshape(len(stream), STREAMS, -1)
        innovation = active - predictions[:, 0]
        corrected = predictions + (self.coefficients(active) + 1)[..., None] * innovation[:, None]
        first = corrected[:, 0]
        others = corrected[:, 1:] + self.inner(first * self.scale, context)[:, None]
        return torch.cat([first, others.flatten(1), shared_kv], 1)


class Laurel:
    def __init__(self, part: parts.Laurel, load: Loader) -> None:
        self.down_proj = Linear(load, Role.LAUREL_DOWN)
        self.up_proj = Linear(load, Role.LAUREL_UP)
        self.norm = load_norm(load, Role.LAUREL_NORM)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return x + self.norm(self.up_proj(self.down_proj(x)))
