"""The mixers that carry a state from token to token."""

import torch
from torch import Tensor

from ggufsmith.arch.parts import recurrent as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.ops import Activation, Ops, Recurrence
from ggufsmith.runtime.basics import ForwardContext, Linear, Loader, Norm


class _Convolution:
    """Each channel by itself, over a token and the few before it."""

    def __init__(self, load: Loader, role: Role) -> None:
        self.taps, self.bias = load.floats(role).T.contiguous(), load.bias(role)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        new = context.batch.split(x, -1)
        history = context.recall("history", x.new_zeros((len(new), len(self.taps) - 1, x.shape[1])))
        inputs, count = torch.cat([history, new], 1), new.shape[1]
        context.remember("history", inputs[:, count:])
        y = inputs[:, :count] * self.taps[0]
        for tap in range(1, len(self.taps)):
            y += inputs[:, tap : tap + count] * self.taps[tap]
        return (y if self.bias is None else y + self.bias).view(x.shape)


def _scan(ops: Ops, recurrence: Recurrence, context: ForwardContext) -> Tensor:
    y, state = ops.scan(
        recurrence, context.recall("state", recurrence.values.new_zeros(recurrence.state_shape))
    )
    context.remember("state", state)
    return y


class ShortConvolution:
    def __init__(self, part: parts.ShortConvolution, load: Loader) -> None:
        self.input, self.output = Linear(load, Role.CONV_IN), Linear(load, Role.CONV_OUT)
        self.convolve = _Convolution(load, Role.CONV)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        before, after, values = self.input(x).chunk(3, 1)
        return self.output(after * self.convolve(before * values, context))


class _StateSpace:
    def __init__(self, part: parts.Scanning, load: Loader) -> None:
        self.part, self.ops = part, load.ops
        self.input, self.output = Linear(load, Role.SSM_IN), Linear(load, Role.SSM_OUT)
        self.convolve = _Convolution(load, Role.SSM_CONV)
        self.rates, self.skip = load.floats(Role.SSM_RATES), load.floats(Role.SSM_SKIP).view(-1, 1)

    def mix(
        self, values: Tensor, keys: Tensor, queries: Tensor, steps: Tensor, context: ForwardContext
    ) -> Tensor:
        split = context.batch.split
        steps = split(self.ops.activate(Activation.SOFTPLUS, steps), -1)
        heads = split(values, steps.shape[2], -1)
        queries, keys = (split(x, -1, self.part.state) for x in (queries, keys))
        rates = self.rates.view(steps.shape[2], -1)
        y = _scan(self.ops, Recurrence(queries, keys, heads * steps[..., None], steps, rates), context)
        return (y + heads * self.skip).reshape(values.shape)


class Mamba(_StateSpace):
    def __init__(self, part: parts.Mamba, load: Loader) -> None:
        super().__init__(part, load)
        self.select, self.steps = Linear(load, Role.SSM_X), Linear(load, Role.SSM_STEP)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        values, gates = self.input(x).chunk(2, 1)
        values = self.ops.activate(Activation.SILU, self.convolve(values, context))
        low, keys, queries = self.select(values).split_with_sizes(
            [self.part.rank, self.part.state, self.part.state], 1
        )
        return self.output(self.ops.swiglu(gates, self.mix(values, keys, queries, self.steps(low), context)))


class Mamba2(_StateSpace):
    def __init__(self, part: parts.Mamba2, load: Loader) -> None:
        super().__init__(part, load)
        self.step_bias, self.norm = load.floats(Role.SSM_STEP_BIAS), Norm(load, Role.SSM_NORM)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part, selected = self.part, self.part.groups * self.part.state
        gates, inputs, steps = self.input(x).split_with_sizes([part.inner, part.convolved, part.rank], 1)
        inputs = self.ops.activate(Activation.SILU, self.convolve(inputs, context))
        values, keys, queries = inputs.split_with_sizes([part.inner, selected, selected], 1)
        mixed = self.mix(values, keys, queries, steps + self.step_bias, context)
        return self.output(self.norm(self.ops.swiglu(gates, mixed)))


class DeltaNet:
    def __init__(self, part: parts.DeltaNet, load: Loader) -> None:
        self.part, self.ops, self.epsilon = part, load.ops, load.stream.epsilon
        self.input, self.gates, self.output = (
            Linear(load, role) for role in (Role.ATTN_QKV, Role.ATTN_GATE, Role.SSM_OUT)
        )
        roles = (Role.SSM_BETA, Role.SSM_ALPHA) if part.tiled else (Role.SSM_BETA_ALPHA,)
        self.controls = [Linear(load, role) for role in roles]
        self.convolve, self.norm = _Convolution(load, Role.SSM_CONV), Norm(load, Role.SSM_NORM)
        self.step_bias, self.rates = load.floats(Role.SSM_STEP_BIAS), load.floats(Role.SSM_RATES).view(-1, 1)
        # RMS norms with these gains give keys of length 1, and queries of 1 over the root of their size.
        self.key_gain, self.query_gain = (
            load.constant(part.state, part.state**power) for power in (-0.5, -1)
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part, ops, split = self.part, self.ops, context.batch.split
        inputs, gates, controls = self.input(x), self.gates(x), [linear(x) for linear in self.controls]
        if not part.tiled:
            controls = [y.flatten(1) for y in controls[0].view(len(x), part.groups, 2, -1).unbind(2)]
        selected = part.groups * part.state
        q, k, v = ops.activate(Activation.SILU, self.convolve(inputs, context)).split_with_sizes(
            [selected, selected, part.inner], 1
        )

        def direction(y: Tensor, gain: Tensor) -> Tensor:
            y = split(
                ops.rms_norm(y.reshape(-1, part.state), gain, self.epsilon / part.state), -1, part.state
            )
            return y.repeat(1, 1, part.rank // part.groups, 1) if part.tiled else y

        recurrence = Recurrence(
            direction(q, self.query_gain),
            direction(k, self.key_gain),
            values=split(v, part.rank, -1),
            steps=split(ops.activate(Activation.SOFTPLUS, controls[1] + self.step_bias), -1),
            rates=self.rates,
            strengths=split(ops.activate(Activation.SIGMOID, controls[0]), -1),
        )
        return self.output(ops.swiglu(gates, self.norm(_scan(ops, recurrence, context)).reshape(gates.shape)))
