"""Feed-forward blocks: dense, shared, and routed among experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Footprint, Part, Slot
from ggufsmith.arch.parts.wiring import Either, Sum, Test
from ggufsmith.arch.settings import Settings, Wanted, invalid
from ggufsmith.formats.original import Difference
from ggufsmith.formats.roles import Role

Activation = Literal["silu", "gelu", "relu2", "clamped", "limited", "capped", "exact_gelu", "sparse_gelu"]

_EXACT_GELU = "gelu", "gelu_python"  # llama.cpp has only the tanh form, which is within 0.0005 of it
_SPELLINGS = {
    "silu": ("silu", "swish", "swiglu"),
    "gelu": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", *_EXACT_GELU),
    "sparse_gelu": ("gelu_pytorch_tanh",),
    "relu2": ("relu2",),
    "clamped": ("silu", "swiglu"),
    **dict.fromkeys(("limited", "capped"), ("silu",)),
}
ACTIVATION = "hidden_activation"
_STATED_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "geglu": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "silu": "silu",
    "swish": "silu",
    "swiglu": "silu",
}
# The keys that bound the gate and the other half, and their names in a config.
_BOUNDS = {
    "limited": (("swiglu_clamp_exp", "swiglu_limit"),) * 2,
    "capped": (
        ("activation.situ_beta", "mlp_gate_softcap"),
        ("activation.situ_linear_beta", "mlp_up_softcap"),
    ),
}
_EXPERT_WIDTH = "expert_feed_forward_length"
_SHARED_WIDTH = "expert_shared_feed_forward_length"
_SOFTMAX = 1
_SIGMOID = 2
_ROOT_OF_SOFTPLUS = 4


@dataclass(frozen=True)
class FeedForward(Part):
    """A dense feed-forward block, which is gated unless `gate` is None.

    If `fused`, the gate is the first half of the up matrix. "clamped" is gpt-oss's activation. "limited" is
    SwiGLU of clamped inputs, and "capped" has soft caps. "sparse_gelu" keeps about the top 5% of a token's
    gates.
    """

    activation: Activation = "silu"
    bias: Wanted = False
    gate: Role | None = Role.FFN_GATE
    up: Role = Role.FFN_UP
    down: Role = Role.FFN_DOWN
    fused: bool = False
    stated_activation: bool = False  # a file may name another
    stated_times: int = 1  # the width in a config or a file, over the real one

    width: int = 0

    def keys(self, config: Config) -> Keys:
        config.one_of("hidden_act", *_SPELLINGS[self.activation])
        bounds = {key: config.real(name) for key, name in _BOUNDS.get(self.activation, ())}
        return {"feed_forward_length": config.counts("intermediate_size"), **bounds}

    def bounds(self, s: Settings) -> list[float]:
        return [s.positive(key) for key, _ in _BOUNDS.get(self.activation, ())]

    def differences(self, config: Config) -> Iterator[Difference]:
        if self.activation == "gelu" and config.values.get("hidden_act") in _EXACT_GELU:
            text = "llama.cpp computes GELU in its tanh form."
            yield Difference("hidden_act", text, tolerated=True, settings={"activation": "exact_gelu"})

    def sized(self, s: Settings) -> Self | None:
        width = s.count("feed_forward_length") // self.stated_times
        if not (self.stated_activation and s.states(ACTIVATION)):
            return replace(self, width=width)
        activation = _STATED_ACTIVATIONS.get(s.metadata.read(s.name(ACTIVATION), str))
        if activation is None:
            raise s.unsupported(ACTIVATION)
        return replace(self, width=width, activation=activation)

    def _matrices(self, stack: tuple[int, ...], columns: int, first: Role | None = None) -> Iterator[Slot]:
        """The slots of gate, up and down.

        `first` is another matrix that is applied to their input before them.
        """
        if self.gate and not self.fused:
            yield Slot(self.gate, (*stack, self.width, columns), self.bias, same_input_as=first)
            first = first or self.gate
        rows = 2 * self.width if self.fused else self.width
        yield Slot(self.up, (*stack, rows, columns), self.bias, same_input_as=first)
        yield Slot(self.down, (*stack, columns, self.width), self.bias)

    def slots(self, s: Settings) -> Iterator[Slot]:
        return self._matrices((), s.hidden)

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(working=3 * self.width)


GELU_MLP = FeedForward("gelu", bias=True, gate=None)


@dataclass(frozen=True)
class SharedExpert(FeedForward):
    """An expert that is applied to every token.

    If `counted`, it is as wide as some number of routed experts. If `switched`, a sigmoid of the input scales
    its result. If `optional`, it exists only where a width is stated.
    """

    gate: Role | None = Role.SHARED_GATE
    up: Role = Role.SHARED_UP
    down: Role = Role.SHARED_DOWN
    counted: bool = False
    switched: bool = False
    optional: bool = False
    like_the_routed: bool = False  # in width, and not like a dense block, where none is stated

    def keys(self, config: Config) -> Keys:
        if self.counted:
            return {"expert_shared_count": config.count("n_shared_experts")}
        count = config.count_or_zero if self.optional else config.count
        return {_SHARED_WIDTH: count("shared_expert_intermediate_size")}

    def sized(self, s: Settings) -> Self | None:
        key = "swiglu_clamp_shexp"
        if self.activation == "limited" and s.states(key) and s.positive(key) != self.bounds(s)[0]:
            raise s.unsupported(key)
        if self.optional and not s.count_or_zero(_SHARED_WIDTH):
            return None
        if self.counted:
            return replace(self, width=s.count(_EXPERT_WIDTH) * s.count("expert_shared_count"))
        usual = s.count_or_zero(_EXPERT_WIDTH if self.like_the_routed else "feed_forward_length")
        return replace(self, width=s.count(_SHARED_WIDTH, usual))

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield from self._matrices((), s.hidden, Role.SHARED_SWITCH if self.switched else None)
        if self.switched:
            yield Slot(Role.SHARED_SWITCH, (s.hidden,))

    @property
    def direct(self) -> bool:
        return not self.switched


@dataclass(frozen=True)
class Experts(FeedForward):
    """A mixture of experts: a router scores them for each token, and the top few are mixed by their scores.

    A `correction` is added to the scores for the choice alone. With `stated` routing, the file says whether
    the routing weights sum to 1, by what they are scaled, and whether only the best groups of experts take
    part.
    """

    gate: Role | None = Role.EXPERT_GATE
    up: Role = Role.EXPERT_UP
    down: Role = Role.EXPERT_DOWN
    own_width: bool = True  # apart from that of dense blocks
    sigmoid: bool = False  # and not softmax
    renormalize: bool = True
    correction: Wanted = False
    correction_role: Role = Role.ROUTER_CORRECTION
    weight_before_ffn: bool = False  # a routing weight scales its expert's input, not its result
    stated: bool = False
    fixed_norm: bool = False  # the config says whether to renormalize, and llama.cpp does not ask
    fixed_scoring: bool = False  # whatever the file says
    ranks_groups_by_one: bool = True  # in the original, where routing is by softmax
    learned_scales: bool = False  # experts and router each norm the input, and each expert has a scale

    count: int = 0
    used: int = 0
    groups: int = 1
    groups_used: int = 1
    group_leaders: int = 2  # the experts whose scores rank a group
    scale: float = 1
    latent_size: int = 0  # the width of the down projection of the experts' input, if any

    def keys(self, config: Config) -> Keys:
        width = config.count("moe_intermediate_size" if self.own_width else "intermediate_size")
        keys = {
            **super().keys(
                config if config.has("intermediate_size") else config.plus({"intermediate_size": width})
            ),
            "expert_count": config.count("num_local_experts"),
            "expert_used_count": config.count("num_experts_per_tok"),
        }
        if self.own_width:
            keys[_EXPERT_WIDTH] = width
        if self.sigmoid or self.stated:
            keys["expert_gating_func"] = _SIGMOID if self.sigmoid else _SOFTMAX
        if self.stated:
            keys["expert_weights_norm"] = config.flag("norm_topk_prob")
            keys["expert_weights_scale"] = config.real("routed_scaling_factor", 1.0)
            groups = config.count("n_group", 1)
            groups_used = config.count("topk_group", 1)
            # llama.cpp refuses several groups that are all used.
            if groups == groups_used:
                groups = groups_used = 1
            keys["expert_group_count"] = groups
            keys["expert_group_used_count"] = groups_used
            if config.has("moe_latent_size"):
                keys["moe_latent_size"] = config.count("moe_latent_size")
        return keys

    def differences(self, config: Config) -> Iterator[Difference]:
        yield from super().differences(config)
        if self.fixed_norm and (wanted := config.flag("norm_topk_prob")) != self.renormalize:
            text = (
                f"llama.cpp {'never' if wanted else 'always'} scales the routing weights "
                "of this family's experts to sum to 1."
            )
            yield Difference("norm_topk_prob", text, settings={"renormalize": wanted})
        ranks_by_one = self.stated and not self.sigmoid and self.ranks_groups_by_one
        if ranks_by_one and config.count("n_group", 1) > config.count("topk_group", 1):
            text = "llama.cpp ranks groups of experts by their best two, and this model by their best one."
            yield Difference("topk_method", text, tolerated=True, settings={"group_leaders": 1})

    def sized(self, s: Settings) -> Self:
        count = s.count("expert_count")
        used = s.count("expert_used_count")
        dense = s.count_or_zero("feed_forward_length")
        part = replace(
            self,
            count=count,
            used=used,
            width=s.count(_EXPERT_WIDTH, dense // used) if self.own_width else s.count("feed_forward_length"),
            correction=s.has(self.correction_role, self.correction),
            renormalize=s.exact.get("renormalize", self.renormalize),
            group_leaders=s.exact.get("group_leaders", self.group_leaders),
        )
        if s.has(Role.EXPERT_GATE_UP):
            part = replace(part, up=Role.EXPERT_GATE_UP, fused=True)
        if (self.sigmoid or self.stated) and not self.fixed_scoring:
            function = s.count_or_zero("expert_gating_func")
            if function > _SIGMOID:
                raise s.unsupported("expert_gating_func")
            part = replace(part, sigmoid=function == _SIGMOID if function else self.sigmoid)
        if self.stated:
            part = replace(
                part,
                renormalize=part.renormalize if self.fixed_norm else s.flag("expert_weights_norm", False),
                scale=s.real("expert_weights_scale", 0.0) or 1,
                groups=s.count_or_zero("expert_group_count") or 1,
                groups_used=s.count_or_zero("expert_group_used_count") or 1,
                latent_size=s.count_or_zero("moe_latent_size"),
            )
        if count % part.groups or part.groups_used > part.groups or 1 < part.groups == count:
            raise invalid(
                f"{count} experts cannot be {part.groups} groups, of which {part.groups_used} are used"
            )
        if used > count // part.groups * part.groups_used:
            raise invalid(f"each token uses {used} of {count} experts")
        return part

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.ROUTER, (self.count, s.hidden), self.bias)
        if self.correction:
            yield Slot(self.correction_role, (self.count,))
        if self.learned_scales:
            yield from (Slot(role, (s.hidden,)) for role in (Role.EXPERT_NORM, Role.ROUTER_SCALE))
            yield Slot(Role.EXPERT_SCALE, (self.count,))
        if self.latent_size:
            yield Slot(Role.EXPERT_LATENT_DOWN, (self.latent_size, s.hidden), same_input_as=Role.ROUTER)
            yield Slot(Role.EXPERT_LATENT_UP, (s.hidden, self.latent_size))
        yield from self._matrices((self.count,), self.latent_size or s.hidden)

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(working=self.used * (3 * self.width + s.hidden))

    @property
    def direct(self) -> bool:
        return bool(self.latent_size) or (self.renormalize and self.scale == 1 and not self.learned_scales)


@dataclass(frozen=True)
class HashedExperts(Experts):
    """Experts whose scores are the root of a softplus.

    In the first layers, a table chooses them `by_token`.
    """

    stated: bool = True
    fixed_scoring: bool = True
    renormalizes_one: bool = True  # the weight of a token's only expert

    by_token: bool = False

    def keys(self, config: Config) -> Keys:
        hashed = config.count_or_zero("num_hash_layers")
        return {**super().keys(config), "expert_gating_func": _ROOT_OF_SOFTPLUS, "hash_layer_count": hashed}

    def sized(self, s: Settings) -> Self:
        s.refuse("expert_gating_func", unless=_ROOT_OF_SOFTPLUS)
        by_token = s.layer < s.count_or_zero("hash_layer_count")
        part = super().sized(s)
        if part.groups > part.groups_used:
            raise s.unsupported("expert_group_count")
        renormalize = part.renormalize and (self.renormalizes_one or part.used > 1)
        return replace(part, by_token=by_token, correction=not by_token, renormalize=renormalize)

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield from super().slots(s)
        if self.by_token:
            yield Slot(Role.EXPERTS_BY_TOKEN, (s.vocabulary, self.used), holds="integers")


def dense_at_first(*later: Part, activation: Activation = "silu") -> Part:
    """A dense block in the first few layers, and the `later` parts in the rest."""
    first = Test(
        lambda s: s.layer < s.count_or_zero("leading_dense_block_count"),
        lambda config: {"leading_dense_block_count": config.count_or_zero("first_k_dense_replace")},
    )
    return Either(first, FeedForward(activation), Sum(later))


def dense_between(*routed: Part) -> Part:
    """The `routed` parts in every n-th layer after the first few, and a dense block in the rest."""
    leading = "leading_dense_block_count"
    step = "interleave_moe_layer_step"
    routes = Test(
        lambda s: s.layer >= s.count_or_zero(leading) and (s.layer + 1) % s.count(step) == 0,
        lambda config: {leading: config.count_or_zero("first_k_dense_replace"), step: config.count(step, 1)},
    )
    return Either(routes, Sum(routed), FeedForward())


@dataclass(frozen=True)
class LayerInput(Part):
    """A short embedding of the token for each layer, mixed with a projection of the token's main embedding.

    The stream gates the result. Without a `table`, the projection is all that there is.
    """

    table: bool = True
    width: int = 0

    def keys(self, config: Config) -> Keys:
        return {"embedding_length_per_layer_input": config.count_or_zero("hidden_size_per_layer_input")}

    def sized(self, s: Settings) -> Self | None:
        width = s.count("embedding_length_per_layer_input", least=0)
        return replace(self, width=width) if width else None

    def slots(self, s: Settings) -> Iterator[Slot]:
        if self.table:
            yield Slot(Role.LAYER_EMBEDDING, (s.vocabulary, s.layers * self.width))
        yield Slot(Role.LAYER_PROJECTION, (s.layers * self.width, s.hidden))
        yield Slot(Role.LAYER_PROJECTION_NORM, (self.width,))
        yield Slot(Role.LAYER_INPUT_GATE, (self.width, s.hidden))
        yield Slot(Role.LAYER_INPUT_OUT, (s.hidden, self.width))
        yield Slot(Role.LAYER_INPUT_NORM, (s.hidden,))

    @property
    def direct(self) -> bool:
        return False
