"""Feed-forward networks, which take each token by itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ggufsmith.arch.parts import feed_forward as parts
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation, Route
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.layers.context import ForwardContext, Module
from ggufsmith.runtime.layers.functional import row_sums, softcap, sqrt
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm

_QUANTILE_95 = 1.6448536  # of the normal distribution


def activate(ops: Ops, activation: str, x: Tensor) -> Tensor:
    """Applies the activation of that name to x [tokens, width]."""
    if activation == "exact_gelu":  # only an original model has it, so its bits may differ between processors
        return torch.nn.functional.gelu(x)
    if activation == "quick_gelu":
        return x * ops.activate(Activation.SIGMOID, x * 1.702)
    if activation == "unfused_silu":  # `glu` fuses "silu" with its product, which rounds differently
        return ops.activate(Activation.SILU, x)
    if activation == "sparse_gelu":
        centered = ops.center(x)
        deviation = sqrt(row_sums(ops, centered.square()) / x.shape[1] + 1e-30)
        return ops.activate(Activation.GELU, (centered - _QUANTILE_95 * deviation).relu())
    if activation == "relu2":
        return x.relu() * x
    return ops.activate(Activation[activation.upper()], x)


def glu(ops: Ops, activation: str, gate: Tensor, up: Tensor, bounds: Sequence[float] = ()) -> Tensor:
    """A gated linear unit: the activation of `gate`, times `up`. Some kinds have `bounds` for the two."""
    if activation == "silu":
        return ops.swiglu(gate, up)
    if activation == "limited":
        return ops.swiglu(gate.clamp(max=bounds[0]), up.clamp(-bounds[1], bounds[1]))
    if activation == "capped":
        capped_gate = softcap(ops, gate, bounds[0])
        capped_up = softcap(ops, up, bounds[1])
        return capped_gate * ops.activate(Activation.SIGMOID, gate) * capped_up
    if activation == "clamped":
        return activate(ops, "quick_gelu", gate.clamp(max=7)) * (up.clamp(-7, 7) + 1)
    return activate(ops, activation, gate) * up


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))) without a gate.

    `in_projs` are the gate and up projections, or the up projection alone, or one `fused` matrix for both.
    """

    ops: Ops
    in_projs: Sequence[Linear]
    down_proj: Linear
    activation: str
    bounds: Sequence[float] = ()
    fused: bool = False

    def __call__(self, x: Tensor, route: Route | None = None, *, weight_inputs: bool = False) -> Tensor:
        """x: [tokens, hidden]. With a route, the matrices are stacks, and the result has a row for each
        assignment. `weight_inputs` applies the routing weights before the activation, as Llama 4 does."""
        projected = [linear(x, route) for linear in self.in_projs]
        if weight_inputs and route and route.weights is not None:
            projected = [y * route.weights[:, None] for y in projected]
            route = replace(route, weights=torch.ones_like(route.weights))
        if self.fused:
            projected = [*projected[0].chunk(2, 1)]
        if len(projected) == 2:
            gate, up = projected
            h = glu(self.ops, self.activation, gate, up, self.bounds)
        else:
            h = activate(self.ops, self.activation, projected[0])
        return self.down_proj(h, route and replace(route, input_rows=None))


def load_mlp(part: parts.FeedForward, load: Loader) -> Mlp:
    roles = [part.gate, part.up] if part.gate and not part.fused else [part.up]
    return Mlp(
        load.ops,
        in_projs=[Linear(load, role) for role in roles],
        down_proj=Linear(load, part.down),
        activation=load.settings.exact.get("activation", part.activation),
        bounds=part.bounds(load.settings),
        fused=part.fused,
    )


def feed_forward(part: parts.FeedForward, load: Loader) -> Module:
    mlp = load_mlp(part, load)
    return lambda x, context: mlp(x)


class LayerInput:
    """Gemma's per-layer embeddings. Each layer looks its tokens up again, so nothing is carried."""

    def __init__(self, part: parts.LayerInput, load: Loader) -> None:
        self.load = load
        self.activation = load.settings.exact.get("activation", "gelu")
        start = load.settings.layer * part.width
        stop = start + part.width
        self.columns = slice(start, stop) if part.table else None
        self.projection = load.rows(load.source.tensors[Role.LAYER_PROJECTION.tensor()], start, stop)
        self.projection_norm = load_norm(load, Role.LAYER_PROJECTION_NORM)
        self.norm = load_norm(load, Role.LAYER_INPUT_NORM)
        self.gate_proj = Linear(load, Role.LAYER_INPUT_GATE)
        self.out_proj = Linear(load, Role.LAYER_INPUT_OUT)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        load = self.load
        # The embedding's scale and the projection's cancel.
        projected = self.projection_norm(load.ops.matmul(self.projection, load.embeddings(context.batch)))
        per_layer_input = projected
        if self.columns:
            embedded = load.look_up_tokens(Role.LAYER_EMBEDDING, context.batch)[:, self.columns]
            embedded = embedded * projected.shape[1] ** 0.5
            per_layer_input = (projected + embedded) * 0.5**0.5
        gate = self.gate_proj(x)
        return self.norm(self.out_proj(glu(load.ops, self.activation, gate, per_layer_input)))
