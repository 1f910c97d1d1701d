"""The mixers that carry a state from token to token."""

import torch
from torch import Tensor

from ggufsmith.arch.parts import recurrent as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation, Recurrence
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.convolution import Convolution
from ggufsmith.runtime.layers.linear import JoinableLinears, Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import Norm


def _scan(ops: Ops, recurrence: Recurrence, context: ForwardContext) -> Tensor:
    y, state = ops.scan(
        recurrence, context.recall("state", recurrence.values.new_zeros(recurrence.state_shape))
    )
    context.remember("state", state)
    return y


class ShortConvolution:
    def __init__(self, part: parts.ShortConvolution, load: Loader) -> None:
        self.input, self.output = Linear(load, Role.CONV_IN), Linear(load, Role.CONV_OUT)
        self.convolve = Convolution(load, Role.CONV)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        before, after, values = self.input(x).chunk(3, 1)
        return self.output(after * self.convolve(before * values, context))


class _StateSpace:
    def __init__(self, part: parts.Scanning, load: Loader) -> None:
        self.part, self.ops = part, load.ops
        self.input, self.output = Linear(load, Role.SSM_IN), Linear(load, Role.SSM_OUT)
        self.convolve = Convolution(load, Role.SSM_CONV)
        self.rates, self.skip = load.floats(Role.SSM_A), load.floats(Role.SSM_SKIP).view(-1, 1)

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
        self.select, self.steps = Linear(load, Role.SSM_X), Linear(load, Role.SSM_DT)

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
        self.step_bias, self.norm = load.floats(Role.SSM_DT_BIAS), Norm(load, Role.SSM_NORM)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part, selected = self.part, self.part.groups * self.part.state
        gates, inputs, steps = self.input(x).split_with_sizes([part.inner, part.convolved, part.rank], 1)
        inputs = self.ops.activate(Activation.SILU, self.convolve(inputs, context))
        values, keys, queries = inputs.split_with_sizes([part.inner, selected, selected], 1)
        mixed = self.mix(values, keys, queries, steps + self.step_bias, context)
        return self.output(self.norm(self.ops.swiglu(gates, mixed)))


class _Directions:
    """Keys of length 1, and queries of 1 over the root of their size, as RMS norms give them."""

    def __init__(self, load: Loader, size: int, epsilon: float) -> None:
        self.ops, self.size, self.epsilon = load.ops, size, epsilon / size
        self.query_gain, self.key_gain = (load.constant(size, size**power) for power in (-1, -0.5))

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return (
            self.ops.rms_norm(q.reshape(-1, self.size), self.query_gain, self.epsilon),
            self.ops.rms_norm(k.reshape(-1, self.size), self.key_gain, self.epsilon),
        )


class _BetaAndAlphaByGroup:
    """One matrix, in which each group's rows for beta are followed by its rows for alpha."""

    def __init__(self, load: Loader, groups: int) -> None:
        self.linear = Linear(load, Role.SSM_BETA_ALPHA)
        self.groups = groups

    def __call__(self, x: Tensor) -> list[Tensor]:
        by_group = self.linear(x).view(len(x), self.groups, 2, -1)
        return [half.flatten(1) for half in by_group.unbind(2)]


class DeltaNet:
    def __init__(self, part: parts.DeltaNet, load: Loader) -> None:
        self.part, self.ops = part, load.ops
        self.qkv_and_gate = JoinableLinears(load, Role.ATTN_QKV_GATE, (part.convolved, part.inner))
        self.beta_and_alpha = (
            JoinableLinears(load, Role.SSM_BETA_THEN_ALPHA, (part.rank, part.rank))
            if part.tiled
            else _BetaAndAlphaByGroup(load, part.groups)
        )
        self.output = Linear(load, Role.SSM_OUT)
        self.convolve, self.norm = Convolution(load, Role.SSM_CONV), Norm(load, Role.SSM_NORM)
        self.step_bias, self.rates = load.floats(Role.SSM_DT_BIAS), load.floats(Role.SSM_A).view(-1, 1)
        self.directions = _Directions(load, part.state, load.stream.epsilon)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part, ops, split = self.part, self.ops, context.batch.split
        inputs, gates = self.qkv_and_gate(x)
        beta, alpha = self.beta_and_alpha(x)
        selected = part.groups * part.state
        q, k, v = ops.activate(Activation.SILU, self.convolve(inputs, context)).split_with_sizes(
            [selected, selected, part.inner], 1
        )
        q, k = (split(y, -1, part.state) for y in self.directions(q, k))
        recurrence = Recurrence(
            queries=q.repeat(1, 1, part.rank // part.groups, 1) if part.tiled else q,
            keys=k.repeat(1, 1, part.rank // part.groups, 1) if part.tiled else k,
            values=split(v, part.rank, -1),
            dt=split(ops.activate(Activation.SOFTPLUS, alpha + self.step_bias), -1),
            A=self.rates,
            beta=split(ops.activate(Activation.SIGMOID, beta), -1),
        )
        y = self.norm(_scan(ops, recurrence, context)).reshape(gates.shape)
        return self.output(
            ops.activate(Activation.SIGMOID, gates) * y if part.sigmoid else ops.swiglu(gates, y)
        )


class KimiDelta:
    def __init__(self, part: parts.KimiDelta, load: Loader) -> None:
        self.part, self.ops, self.norm = part, load.ops, Norm(load, Role.SSM_NORM)
        self.qkv = JoinableLinears(load, Role.ATTN_QKV, [part.heads * part.size] * 3)
        self.controls = [Linear(load, role) for role in part.CONTROLS]
        self.convolutions = [Convolution(load, role, role) for role in part.CONVOLUTIONS]
        self.paces, self.gates, self.output = (
            Linear(load, role) for role in (Role.SSM_F_UP, Role.SSM_GATE_UP, Role.ATTN_OUTPUT)
        )
        self.step_bias, self.rates = load.floats(Role.SSM_DT_BIAS), load.floats(Role.SSM_A).view(-1, 1)
        self.directions = _Directions(load, part.size, 1e-6)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, split, heads = self.ops, context.batch.split, self.part.heads
        inputs = self.qkv(x)
        strengths, paces, gates = (linear(x) for linear in self.controls)
        pairs = zip(self.convolutions, inputs, strict=True)
        q, k, v = (ops.activate(Activation.SILU, convolve(y, context)) for convolve, y in pairs)
        q, k = self.directions(q, k)
        recurrence = Recurrence(
            queries=split(q, heads, -1),
            keys=split(k, heads, -1),
            values=split(v, heads, -1),
            dt=split(torch.ones_like(strengths), -1),
            A=self.rates,
            beta=split(ops.activate(Activation.SIGMOID, strengths), -1),
            g=split(ops.activate(Activation.SOFTPLUS, self.paces(paces) + self.step_bias), heads, -1),
        )
        y = self.norm(_scan(ops, recurrence, context)).reshape(v.shape)
        return self.output(ops.activate(Activation.SIGMOID, self.gates(gates)) * y)
