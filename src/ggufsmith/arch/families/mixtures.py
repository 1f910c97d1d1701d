"""Mixtures of experts that are otherwise close to Llama: OLMoE, MiniMax, ERNIE, HY 3 and Llama 4."""

from dataclasses import replace
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.llama import INTERLEAVED, MIXTRAL, PLAIN, every_fourth_unrotated
from ggufsmith.arch.families.routed import MTP_TENSORS, dense_layers
from ggufsmith.arch.family import OCTOBER_2026
from ggufsmith.arch.layouts import piece, shared_expert, sources
from ggufsmith.arch.parts.attention import CHUNK, UNNORMED_EXPERTS, Attention, ChunkedAttention
from ggufsmith.arch.parts.feed_forward import Experts, FeedForward, SharedExpert, dense_between
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.wiring import Either, Sum, Test
from ggufsmith.arch.transforms import FirstOf, Reshaped, Rule, SelectRows, Source, Stack, Transposed
from ggufsmith.formats.roles import Role

OLMOE = PLAIN.variant(
    "olmoe",
    "olmoe",
    "OlmoeForCausalLM",
    defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_experts_per_tok": 8},
    spellings={"num_local_experts": "num_experts"},
    fixed={"attention_bias": False, "clip_qkv": None},
    stream=Stream(head="own"),
    mixer=Attention(qk_norm=True, norm_span="all"),
    ffn=Experts(own_width=False, renormalize=False, fixed_norm=True),
)


def _minimax(config: Config) -> dict[str, Any]:
    rotary_factor = config.count("rotary_dim", config.head_dim) / config.head_dim
    return {
        "moe_intermediate_size": config.count("intermediate_size"),
        "partial_rotary_factor": config.real("partial_rotary_factor", rotary_factor),
    }


MINIMAX_M2 = PLAIN.variant(
    "minimax-m2",
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    defaults={
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
    },
    derive=_minimax,
    stream=Stream(head="own"),
    mixer=Attention(Rope(partial=True), any_head_dim=True, qk_norm=True, norm_span="all"),
    ffn=Experts(sigmoid=True, correction=True),
    tensors={
        **{
            role: MIXTRAL.tensors[role]
            for role in (Role.ROUTER, Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_DOWN)
        },
        Role.ROUTER_CORRECTION: FirstOf(
            *(
                Source(f"{module}.e_score_correction_bias", bare=True)
                for module in ("block_sparse_moe", "mlp")
            )
        ),
    },
)


def _shared_width(config: Config) -> dict[str, int]:
    width = config.count_or_zero("n_shared_experts") * config.count("moe_intermediate_size")
    return {"shared_expert_intermediate_size": width}


def _ernie(config: Config) -> dict[str, int]:
    config.one_of("moe_layer_end_index", -1, *range(config.layers - 1, config.layers + 1))
    if config.real("moe_norm_min", 1e-12) > 1e-6:
        raise config.unsupported("moe_norm_min", "llama.cpp always scales the routing weights to sum to 1.")
    return _shared_width(config)


ERNIE_MOE = PLAIN.variant(
    "ernie4_5-moe",
    "ernie4_5_moe",
    "Ernie4_5_MoeForCausalLM",
    defaults={
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "num_experts_per_tok": 6,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
    },
    spellings={
        "num_local_experts": "moe_num_experts",
        "num_experts_per_tok": "moe_k",
        "n_shared_experts": "moe_num_shared_experts",
        "first_k_dense_replace": "moe_layer_start_index",
        "interleave_moe_layer_step": "moe_layer_interval",
    },
    fixed={"use_bias": False},
    derive=_ernie,
    mixer=Attention(INTERLEAVED, any_head_dim=True),
    ffn=dense_between(Experts(correction=True), SharedExpert(optional=True)),
    tensors={
        **shared_expert("mlp.shared_experts"),
        Role.ROUTER_CORRECTION: Reshaped(
            FirstOf(
                *(Source(f"{x}.moe_statics.e_score_correction_bias", bare=True) for x in ("mlp", "mlp.gate"))
            ),
            lambda count: (1, count),
        ),
    },
    dropped="mtp_",
)

# llama.cpp tells a dense layer by its lack of a router.
_HY_ROUTES = Test(
    lambda s: s.layer >= s.count_or_zero("leading_dense_block_count") and s.has(Role.ROUTER, "routed"),
    lambda config: {"leading_dense_block_count": config.count_or_zero("first_k_dense_replace")},
)
_HY_EXPERTS = Experts(
    sigmoid=True, stated=True, correction="routed", correction_role=Role.BARE_ROUTER_CORRECTION
)
_HY_SHARED = [shared_expert(f"mlp.{name}") for name in ("shared_mlp", "shared_experts")]

HY_V3 = PLAIN.variant(
    "hy_v3",
    "hy_v3",
    "HYV3ForCausalLM",
    defaults={
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 11158840.0,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.826,
    },
    spellings={
        "num_local_experts": "num_experts",
        "n_shared_experts": "num_shared_experts",
        "routed_scaling_factor": "router_scaling_factor",
    },
    fixed={"attention_bias": False, "mlp_bias": False},
    derive=lambda config: (
        dense_layers(config) | _shared_width(config) | {"routed": True, "norm_topk_prob": True}
    ),
    mixer=Attention(any_head_dim=True, qk_norm=True),
    ffn=Either(_HY_ROUTES, Sum((_HY_EXPERTS, SharedExpert(like_the_routed=True))), FeedForward()),
    tensors={
        **{role: FirstOf(*(names[role] for names in _HY_SHARED)) for role in _HY_SHARED[0]},
        **MTP_TENSORS,
        **sources(MTP_HEAD_NORM="final_layernorm"),
        Role.ROUTER: FirstOf(Source("mlp.router.gate"), Source("mlp.gate")),
        Role.BARE_ROUTER_CORRECTION: FirstOf(
            Source("mlp.expert_bias", bare=True), Source("mlp.e_score_correction_bias", bare=True)
        ),
    },
    mtp_layer="layers.{layer}.",
    since=OCTOBER_2026,
)


def _llama4(config: Config) -> dict[str, Any]:
    layers = range(config.layers)
    width = config.count("intermediate_size")
    step = config.count("interleave_moe_layer_step", 1)
    config.count("attention_chunk_size")
    if not config.values.get("attn_temperature_tuning", True):  # which early configs give as 4
        raise config.unsupported("attn_temperature_tuning", "llama.cpp always tempers this family's queries.")
    every_fourth_unrotated(config.plus({"no_rope_layers": config.values.get("no_rope_layers") or None}))
    config.one_of(
        "layer_types", ["chunked_attention" if (layer + 1) % 4 else "full_attention" for layer in layers]
    )
    config.one_of("moe_layers", list(layers[step - 1 :: step]))
    config.one_of("use_qk_norm", config.count("num_local_experts") != UNNORMED_EXPERTS)
    widths = dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), width)
    return widths | {"intermediate_size": config.count("intermediate_size_mlp")}


def _inputs_first(name: str) -> Rule:
    return Transposed(Source(f"feed_forward.experts.{name}", bare=True))


def _llama4_experts(name: str, stacked: Rule) -> Rule:
    return FirstOf(stacked, Stack(f"feed_forward.experts.{{}}.{name}"))


LLAMA4 = PLAIN.variant(
    "llama4",
    "llama4_text",
    "Llama4ForCausalLM",
    defaults={
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 1,
        "use_qk_norm": True,
        "attention_chunk_size": CHUNK,
    },
    fixed={
        "attention_bias": False,
        "attention_chunk_size": CHUNK,
        "floor_scale": CHUNK,
        "attn_scale": 0.1,
        "is_causal": True,
    },
    derive=_llama4,
    mixer=ChunkedAttention(replace(INTERLEAVED, scalings=("linear", "llama3")), any_head_dim=True),
    ffn=dense_between(
        Experts(sigmoid=True, fixed_scoring=True, renormalize=False, weight_before_ffn=True),
        SharedExpert(like_the_routed=True),
    ),
    tensors={
        **sources(
            "feed_forward.", FFN_GATE="gate_proj", FFN_UP="up_proj", FFN_DOWN="down_proj", ROUTER="router"
        ),
        **shared_expert("feed_forward.shared_expert"),
        Role.EXPERT_GATE: _llama4_experts(
            "gate_proj", SelectRows(_inputs_first("gate_up_proj"), piece(0, 2))
        ),
        Role.EXPERT_UP: _llama4_experts("up_proj", SelectRows(_inputs_first("gate_up_proj"), piece(1, 2))),
        Role.EXPERT_DOWN: _llama4_experts("down_proj", _inputs_first("down_proj")),
    },
)

FAMILIES = OLMOE, MINIMAX_M2, ERNIE_MOE, HY_V3, LLAMA4
