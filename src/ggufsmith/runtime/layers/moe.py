"""Mixtures of experts."""

import torch
from torch import Tensor

from ggufsmith.arch.parts import feed_forward as parts
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN
from ggufsmith.formats.roles import Role
from ggufsmith.kernels.operands import Activation, Route
from ggufsmith.runtime.layers.context import ForwardContext
from ggufsmith.runtime.layers.feed_forward import load_mlp
from ggufsmith.runtime.layers.functional import row_sums, scaled, sqrt, stable_topk
from ggufsmith.runtime.layers.linear import Linear
from ggufsmith.runtime.layers.loader import Loader
from ggufsmith.runtime.layers.norm import load_norm

_LEAST_WEIGHT_SUM = 2**-14  # the smallest normal number in half precision


class SharedExpert:
    """The expert that every token goes through. Some models scale its output by a learned gate."""

    def __init__(self, part: parts.SharedExpert, load: Loader) -> None:
        self.ops = load.ops
        self.mlp = load_mlp(part, load)
        self.gate = Linear(load, Role.SHARED_SWITCH) if part.switched else None

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        if self.gate is None:
            return self.mlp(x)
        return self.ops.activate(Activation.SIGMOID, self.gate(x)) * self.mlp(x)


class Experts:
    """Routes each token to its top k experts, and sums their outputs by the routing weights."""

    def __init__(self, part: parts.Experts, load: Loader) -> None:
        self.part = part
        self.ops = load.ops
        self.experts = load_mlp(part, load)
        self.router = Linear(load, Role.ROUTER)
        self.expert_ids = load.ops.to_device(torch.arange(part.count + 1))
        self.score_bias = load.floats(part.correction_role) if part.correction else None
        if part.latent_size:
            self.latent_down_proj = Linear(load, Role.EXPERT_LATENT_DOWN)
            self.latent_up_proj = Linear(load, Role.EXPERT_LATENT_UP)
        if part.learned_scales:
            self.norm = load_norm(load, Role.EXPERT_NORM)
            self.router_norm = load_norm(load, Role.ROUTER_SCALE)
            self.expert_scales = load.floats(Role.EXPERT_SCALE)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        """x and the result: [tokens, hidden]."""
        part = self.part
        top_k = part.used
        router_input = self.router_norm(x) * x.shape[1] ** -0.5 if part.learned_scales else x
        topk_ids, routing_weights = self._route(self.router(router_input), context)  # [tokens, top_k]
        if part.learned_scales:
            x = self.norm(x)
            routing_weights = routing_weights * self.expert_scales[topk_ids]
        routing_weights = scaled(routing_weights, part.scale)

        # Sort the token-to-expert assignments, so that each expert's tokens lie together.
        sorted_ids, order = topk_ids.flatten().sort(stable=True)
        token_indices = order // top_k
        route = Route(
            offsets=torch.searchsorted(sorted_ids, self.expert_ids),
            input_rows=token_indices,
            token_indices=token_indices,
            weights=routing_weights.flatten()[order],
        )
        if part.latent_size:
            x = self.latent_down_proj(x)
        outputs = self.experts(x, route, weight_inputs=part.weight_before_ffn)  # [tokens * top_k, width]
        if part.weight_before_ffn:
            routing_weights = torch.ones_like(routing_weights)
        y = self.ops.mix(outputs, order.argsort().view(-1, top_k), routing_weights)
        return self.latent_up_proj(y) if part.latent_size else y

    def _route(self, logits: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Each token's experts and routing weights, [tokens, top_k], from logits [tokens, experts]."""
        part = self.part
        if not part.sigmoid and part.renormalize and part.groups == 1 and self.score_bias is None:
            topk_ids = stable_topk(logits, part.used)
            return topk_ids, self.ops.softmax(logits.gather(1, topk_ids))
        scores = self.ops.activate(Activation.SIGMOID, logits) if part.sigmoid else self.ops.softmax(logits)
        biased_scores = scores if self.score_bias is None else scores + self.score_bias
        if part.groups > part.groups_used:
            biased_scores = self._keep_best_groups(biased_scores)
        topk_ids = stable_topk(biased_scores, part.used)
        return topk_ids, self._routing_weights(scores, topk_ids)

    def _keep_best_groups(self, scores: Tensor) -> Tensor:
        """Scores [tokens, experts], with -inf for the experts outside each token's best groups."""
        part = self.part
        grouped = scores.view(len(scores), part.groups, -1)
        group_scores = grouped.topk(part.group_leaders).values.sum(2)
        group_ranks = stable_topk(group_scores, part.groups).argsort(1)
        is_dropped = group_ranks >= part.groups_used
        return grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)

    def _routing_weights(self, scores: Tensor, topk_ids: Tensor) -> Tensor:
        weights = scores.gather(1, topk_ids)
        if not self.part.renormalize:
            return weights
        return weights / row_sums(self.ops, weights).clamp(min=_LEAST_WEIGHT_SUM)


class HashedExperts(Experts):
    """DeepSeek V4's experts, scored by sqrt(softplus). Its first layers route by a table of token ids."""

    def __init__(self, part: parts.HashedExperts, load: Loader) -> None:
        super().__init__(part, load)
        if part.by_token:
            name = load.name(Role.EXPERTS_BY_TOKEN)
            self.table = torch.from_numpy(load.source.tensors[name].read_all().view("<i4").astype("i8"))
            if self.table.min() < 0 or self.table.max() >= part.count:
                raise InputError(f"{name} in {load.source.label} lists experts that it lacks", DOWNLOAD_AGAIN)

    def _route(self, logits: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        scores = sqrt(self.ops.activate(Activation.SOFTPLUS, logits).clamp(min=1e-20))
        if self.score_bias is None:
            topk_ids = self.ops.to_device(self.table[context.batch.tokens.flatten()])
        else:
            topk_ids = stable_topk(scores + self.score_bias, self.part.used)
        return topk_ids, self._routing_weights(scores, topk_ids)
