"""The mixers that carry a state from token to token: short convolutions, Mamba and the delta rule."""

import torch
from torch import Tensor

from ggufsmith.arch.parts import recurrent as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation, Recurrence
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.convolution import CausalConv1d
from ggufsmith.runtime.layers.linear import JoinableLinears, Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import Norm, load_norm, optional_norm


def _scan(ops: Ops, recurrence: Recurrence, context: ForwardContext) -> Tensor:
    """Runs a recurrence on from each sequence's state. The result is [sequences, tokens, heads, head_dim]."""
    state = context.get_state("state", recurrence.values.new_zeros(recurrence.state_shape))
    y, state = ops.scan(recurrence, state)
    context.set_state("state", state)
    return y


class ShortConvolution:
    """LFM2's convolution, which is gated before and after."""

    def __init__(self, part: parts.ShortConvolution, load: Loader) -> None:
        self.in_proj = Linear(load, Role.CONV_IN)
        self.out_proj = Linear(load, Role.CONV_OUT)
        self.conv = CausalConv1d(load, Role.CONV)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        B, C, u = self.in_proj(x).chunk(3, 1)
        return self.out_proj(C * self.conv(B * u, context))


class _StateSpace:
    """What Mamba and Mamba-2 have in common."""

    def __init__(self, part: parts.Scanning, load: Loader) -> None:
        self.part = part
        self.ops = load.ops
        self.in_proj = Linear(load, Role.SSM_IN)
        self.out_proj = Linear(load, Role.SSM_OUT)
        self.conv = CausalConv1d(load, Role.SSM_CONV)
        self.A = load.floats(Role.SSM_A)
        self.D = load.floats(Role.SSM_SKIP).view(-1, 1)

    def selective_scan(self, u: Tensor, dt: Tensor, B: Tensor, C: Tensor, context: ForwardContext) -> Tensor:
        """h = exp(dt A) h + dt B u, and y = C h + D u.

        u and the result: [tokens, d_inner]; dt, before its softplus: [tokens, heads]; B and C:
        [tokens, groups * d_state].
        """
        batch = context.batch
        heads = dt.shape[1]
        dt = batch.split(self.ops.activate(Activation.SOFTPLUS, dt), heads)
        x = batch.split(u, heads, -1)
        C = batch.split(C, -1, self.part.state)
        B = batch.split(B, -1, self.part.state)
        recurrence = Recurrence(queries=C, keys=B, values=x * dt[..., None], dt=dt, A=self.A.view(heads, -1))
        y = _scan(self.ops, recurrence, context)
        return (y + x * self.D).reshape(u.shape)


class Mamba(_StateSpace):
    """Mamba, in which each channel is a head. Gu and Dao, arXiv 2312.00752."""

    def __init__(self, part: parts.Mamba, load: Loader) -> None:
        super().__init__(part, load)
        self.x_proj = Linear(load, Role.SSM_X)
        self.dt_proj = Linear(load, Role.SSM_DT)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part = self.part
        u, z = self.in_proj(x).chunk(2, 1)  # [tokens, d_inner]
        u = self.ops.activate(Activation.SILU, self.conv(u, context))
        dt, B, C = self.x_proj(u).split_with_sizes([part.rank, part.state, part.state], 1)
        y = self.selective_scan(u, self.dt_proj(dt), B, C, context)
        return self.out_proj(self.ops.swiglu(z, y))


class Mamba2(_StateSpace):
    """Mamba-2. Dao and Gu, arXiv 2405.21060."""

    def __init__(self, part: parts.Mamba2, load: Loader) -> None:
        super().__init__(part, load)
        self.dt_bias = load.floats(Role.SSM_DT_BIAS)
        self.norm = optional_norm(load, Role.SSM_NORM if part.normed else None)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part = self.part
        state_width = part.groups * part.state
        z, uBC, dt = self.in_proj(x).split_with_sizes([part.inner, part.convolved, part.rank], 1)
        uBC = self.ops.activate(Activation.SILU, self.conv(uBC, context))
        u, B, C = uBC.split_with_sizes([part.inner, state_width, state_width], 1)
        y = self.selective_scan(u, dt + self.dt_bias, B, C, context)
        return self.out_proj(self.norm(self.ops.swiglu(z, y)))


def _l2_norm(load: Loader, head_dim: int, epsilon: float, *, scaled: bool = False) -> Norm:
    """An RMS norm that gives each head the length 1 or, if `scaled`, 1 / sqrt(head_dim)."""
    weight = load.constant(head_dim, head_dim ** (-1 if scaled else -0.5))
    return Norm(load.ops, weight, epsilon / head_dim)


class _BetaAndAlphaByGroup:
    """One matrix, in which each group's rows for beta are followed by its rows for alpha."""

    def __init__(self, load: Loader, groups: int) -> None:
        self.linear = Linear(load, Role.SSM_BETA_ALPHA)
        self.groups = groups

    def __call__(self, x: Tensor) -> list[Tensor]:
        by_group = self.linear(x).view(len(x), self.groups, 2, -1)
        return [half.flatten(1) for half in by_group.unbind(2)]


class DeltaNet:
    """The gated delta rule. Yang et al., arXiv 2412.06464."""

    def __init__(self, part: parts.DeltaNet, load: Loader) -> None:
        self.part = part
        self.ops = load.ops
        self.qkvz_proj = JoinableLinears(load, Role.ATTN_QKV_GATE, (part.convolved, part.inner))
        self.ba_proj = (
            JoinableLinears(load, Role.SSM_BETA_THEN_ALPHA, (part.rank, part.rank))
            if part.tiled
            else _BetaAndAlphaByGroup(load, part.groups)
        )
        self.out_proj = Linear(load, Role.SSM_OUT)
        self.conv = CausalConv1d(load, Role.SSM_CONV)
        self.norm = load_norm(load, Role.SSM_NORM)
        self.dt_bias = load.floats(Role.SSM_DT_BIAS)
        self.A = load.floats(Role.SSM_A).view(-1, 1)
        self.q_norm = _l2_norm(load, part.state, load.stream.epsilon, scaled=True)
        self.k_norm = _l2_norm(load, part.state, load.stream.epsilon)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part = self.part
        ops = self.ops
        batch = context.batch
        heads = part.rank
        key_width = part.groups * part.state
        qkv, z = self.qkvz_proj(x)
        beta, alpha = self.ba_proj(x)  # [tokens, heads]
        qkv = ops.activate(Activation.SILU, self.conv(qkv, context))
        q, k, v = qkv.split_with_sizes([key_width, key_width, part.inner], 1)
        q = batch.split(self.q_norm(q), part.groups, -1)
        k = batch.split(self.k_norm(k), part.groups, -1)
        if part.tiled:  # head h belongs to group h mod groups
            q = q.repeat(1, 1, heads // part.groups, 1)
            k = k.repeat(1, 1, heads // part.groups, 1)
        recurrence = Recurrence(
            queries=q,
            keys=k,
            values=batch.split(v, heads, -1),
            dt=batch.split(ops.activate(Activation.SOFTPLUS, alpha + self.dt_bias), heads),
            A=self.A,
            beta=batch.split(ops.activate(Activation.SIGMOID, beta), heads),
        )
        y = self.norm(_scan(ops, recurrence, context)).reshape(z.shape)
        y = ops.activate(Activation.SIGMOID, z) * y if part.sigmoid else ops.swiglu(z, y)
        return self.out_proj(y)


class KimiDelta:
    """The delta rule with a decay g for each row of the state. Kimi Team, arXiv 2510.26692."""

    def __init__(self, part: parts.KimiDelta, load: Loader) -> None:
        self.heads = part.heads
        self.lower_bound = part.lower_bound
        self.ops = load.ops
        self.norm = load_norm(load, Role.SSM_NORM)
        self.qkv_proj = JoinableLinears(load, Role.ATTN_QKV, [part.heads * part.size] * 3)
        self.beta_proj = Linear(load, Role.SSM_BETA)
        self.g_a_proj = Linear(load, Role.SSM_F_DOWN)
        self.z_a_proj = Linear(load, Role.SSM_GATE)
        self.convs = [CausalConv1d(load, role, state_name=role) for role in part.CONVOLUTIONS]
        self.g_b_proj = Linear(load, Role.SSM_F_UP)
        self.z_b_proj = Linear(load, Role.SSM_GATE_UP)
        self.out_proj = Linear(load, Role.ATTN_OUTPUT)
        self.dt_bias = load.floats(Role.SSM_DT_BIAS)
        self.A = load.floats(Role.SSM_A).view(-1, 1)
        self.q_norm = _l2_norm(load, part.size, 1e-6, scaled=True)
        self.k_norm = _l2_norm(load, part.size, 1e-6)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops = self.ops
        batch = context.batch
        qkv = self.qkv_proj(x)
        beta = self.beta_proj(x)  # [tokens, heads]
        g = self.g_a_proj(x)  # [tokens, head_dim]
        z = self.z_a_proj(x)  # [tokens, head_dim]
        q, k, v = (
            ops.activate(Activation.SILU, conv(y, context)) for conv, y in zip(self.convs, qkv, strict=True)
        )
        A, g = self._decay(self.g_b_proj(g) + self.dt_bias)
        recurrence = Recurrence(
            queries=batch.split(self.q_norm(q), self.heads, -1),
            keys=batch.split(self.k_norm(k), self.heads, -1),
            values=batch.split(v, self.heads, -1),
            dt=batch.split(torch.ones_like(beta), self.heads),
            A=A,
            beta=batch.split(ops.activate(Activation.SIGMOID, beta), self.heads),
            g=batch.split(g, self.heads, -1),
        )
        y = self.norm(_scan(ops, recurrence, context)).reshape(v.shape)
        return self.out_proj(ops.activate(Activation.SIGMOID, self.z_b_proj(z)) * y)

    def _decay(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A [heads, 1] and g [tokens, heads * head_dim], whose product is the logarithm of the decay."""
        if not self.lower_bound:
            return self.A, self.ops.activate(Activation.SOFTPLUS, logits)
        sharpened = logits.view(len(logits), self.heads, -1) * -self.A
        g = self.ops.activate(Activation.SIGMOID, sharpened.flatten(1))
        return torch.full_like(self.A, self.lower_bound), g
