"""The blocks that take each token by itself."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ggufsmith.arch.parts import feed_forward as parts
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation, Route
from ggufsmith.kernels.ops import Ops
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.functional import best, root, times
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import Norm


def _activated(
    ops: Ops, activation: parts.Activation, x: Tensor, up: Tensor | None = None, bounds: Sequence[float] = ()
) -> Tensor:
    """With `up`, x is its gate."""
    if up is not None and activation == "limited":
        return ops.swiglu(x.clamp(max=bounds[0]), up.clamp(-bounds[1], bounds[1]))
    if up is not None and activation == "capped":
        gate, up = (
            ops.activate(Activation.TANH, y / cap) * cap for y, cap in zip((x, up), bounds, strict=True)
        )
        return gate * ops.activate(Activation.SIGMOID, x) * up
    if up is not None and activation == "silu":
        return ops.swiglu(x, up)
    if up is not None and activation == "clamped":
        x = x.clamp(max=7)
        return x * ops.activate(Activation.SIGMOID, x * 1.702) * (up.clamp(-7, 7) + 1)
    if activation == "exact_gelu":  # only a reference has it, so its bits may differ between processors
        y = torch.nn.functional.gelu(x)
    else:
        y = x.relu() * x if activation == "relu2" else ops.activate(Activation[activation.upper()], x)
    return y if up is None else y * up


class FeedForward:
    def __init__(self, part: parts.FeedForward, load: Loader) -> None:
        self.ops, self.fused, self.bounds = load.ops, part.fused, part.bounds(load.settings)
        self.activation = load.settings.exact.get("activation", part.activation)
        self.inputs = [Linear(load, role) for role in (None if part.fused else part.gate, part.up) if role]
        self.down = Linear(load, part.down)

    def results(self, x: Tensor, route: Route | None = None, *, shares_first: bool = False) -> Tensor:
        projected = [linear(x, route) for linear in self.inputs]
        if shares_first and route and (shares := route.weights) is not None:
            projected = [y * shares[:, None] for y in projected]
            route = replace(route, weights=torch.ones_like(shares))
        first, *up = projected[0].chunk(2, 1) if self.fused else projected
        inner = _activated(self.ops, self.activation, first, up[0] if up else None, self.bounds)
        return self.down(inner, route and Route(route.offsets, None, route.token_indices, route.weights))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.results(x)


class SharedExpert(FeedForward):
    def __init__(self, part: parts.SharedExpert, load: Loader) -> None:
        super().__init__(part, load)
        self.switch = Linear(load, Role.SHARED_SWITCH) if part.switched else None

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return (
            self.ops.activate(Activation.SIGMOID, self.switch(x)) * self.results(x)
            if self.switch
            else self.results(x)
        )


class Experts(FeedForward):
    def __init__(self, part: parts.Experts, load: Loader) -> None:
        super().__init__(part, load)
        self.part, self.router = part, Linear(load, Role.ROUTER)
        self.numbers = load.ops.to_device(torch.arange(part.count + 1))
        self.correction = load.floats(part.correction_role) if part.correction else None
        if part.latent_size:
            self.narrow, self.widen = Linear(load, Role.EXPERT_LATENT_DOWN), Linear(load, Role.EXPERT_LATENT_UP)
        if part.learned_scales:
            self.norm, self.router_norm = Norm(load, Role.EXPERT_NORM), Norm(load, Role.ROUTER_SCALE)
            self.gains = load.floats(Role.EXPERT_SCALE)

    def _choose(self, logits: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their shares."""
        part, ops = self.part, self.ops
        if not part.sigmoid and part.renormalize and part.groups == 1 and self.correction is None:
            chosen = best(logits, part.used)
            return chosen, ops.softmax(logits.gather(1, chosen))
        scores = ops.activate(Activation.SIGMOID, logits) if part.sigmoid else ops.softmax(logits)
        merits = scores if self.correction is None else scores + self.correction
        if part.groups > part.groups_used:
            grouped = merits.view(len(merits), part.groups, -1)
            ranks = best(grouped.topk(part.group_leaders)[0].sum(2), part.groups).argsort(1)
            merits = grouped.masked_fill((ranks >= part.groups_used)[..., None], -torch.inf).flatten(1)
        return self._with_shares(best(merits, part.used), scores)

    def _with_shares(self, chosen: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        shares = scores.gather(1, chosen)
        return chosen, shares / self.ops.cumsum(shares)[:, -1:].clamp(
            min=2**-14
        ) if self.part.renormalize else shares

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        part = self.part
        chosen, shares = self._choose(
            self.router(self.router_norm(x) * x.shape[1] ** -0.5 if part.learned_scales else x), context
        )
        if part.learned_scales:
            x, shares = self.norm(x), shares * self.gains[chosen]
        shares = times(shares, part.scale)
        experts, order = chosen.flatten().sort(stable=True)  # each expert's tokens together
        tokens = order // part.used
        route = Route(torch.searchsorted(experts, self.numbers), tokens, tokens, shares.flatten()[order])
        results = self.results(self.narrow(x) if part.latent_size else x, route, shares_first=part.weight_before_ffn)
        shares = torch.ones_like(shares) if part.weight_before_ffn else shares
        mixed = self.ops.mix(results, order.argsort().view(-1, part.used), shares)
        return self.widen(mixed) if part.latent_size else mixed


class HashedExperts(Experts):
    def __init__(self, part: parts.HashedExperts, load: Loader) -> None:
        super().__init__(part, load)
        if part.by_token:
            name = load.name(Role.EXPERTS_BY_TOKEN)
            self.table = torch.from_numpy(load.source.tensors[name].read_all().view("<i4").astype("i8"))
            if self.table.min() < 0 or self.table.max() >= part.count:
                raise InputError(f"{name} in {load.source.label} lists experts that it lacks", DOWNLOAD_AGAIN)

    def _choose(self, logits: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        scores = root(self.ops.activate(Activation.SOFTPLUS, logits).clamp(min=1e-20))
        if self.correction is None:
            return self._with_shares(self.ops.to_device(self.table[context.batch.tokens.flatten()]), scores)
        return self._with_shares(best(scores + self.correction, self.part.used), scores)


class LayerInput:
    """Looks its tokens up again in each layer, so that the stream need not carry their embeddings."""

    def __init__(self, part: parts.LayerInput, load: Loader) -> None:
        self.load, first = load, load.settings.layer * part.width
        self.columns = slice(first, first + part.width)
        self.projection = load.rows(
            load.source.tensors[Role.LAYER_PROJECTION.tensor()], first, first + part.width
        )
        self.projection_norm = Norm(load, Role.LAYER_PROJECTION_NORM)
        self.norm = Norm(load, Role.LAYER_INPUT_NORM)
        self.gate, self.output = Linear(load, Role.LAYER_INPUT_GATE), Linear(load, Role.LAYER_INPUT_OUT)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        load, tokens = self.load, context.batch.tokens
        # The embedding's scale and the projection's cancel.
        projected = self.projection_norm(load.ops.matmul(self.projection, load.embeddings(context.batch)))
        own = load.look_up(Role.LAYER_EMBEDDING, tokens)[:, self.columns] * projected.shape[1] ** 0.5
        return self.norm(
            self.output(
                _activated(
                    load.ops,
                    load.settings.exact.get("activation", "gelu"),
                    self.gate(x),
                    (projected + own) * 0.5**0.5,
                )
            )
        )
