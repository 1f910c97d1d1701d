"""Mamba, and the families that mix attention with state-space layers or convolutions."""

from dataclasses import replace
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.llama import GRANITE_MOE, INTERLEAVED, PLAIN
from ggufsmith.arch.families.routed import MTP_TENSORS
from ggufsmith.arch.family import NOVEMBER_2026
from ggufsmith.arch.layouts import convolution, experts, from_a_log, paired, piece, shared_expert, sources
from ggufsmith.arch.parts.attention import Attention
from ggufsmith.arch.parts.base import Part
from ggufsmith.arch.parts.feed_forward import Experts, FeedForward, SharedExpert, dense_at_first
from ggufsmith.arch.parts.mtp import IS_MTP_LAYER
from ggufsmith.arch.parts.recurrent import Mamba, Mamba2, ShortConvolution
from ggufsmith.arch.parts.stream import ROPE_SWITCH, Stream
from ggufsmith.arch.parts.wiring import (
    Either,
    Normed,
    Sublayer,
    Sum,
    Test,
    depending,
    having,
    sequential,
    side_by_side,
)
from ggufsmith.arch.transforms import FirstOf, Reshaped, Rule, Scaled, SelectRows, Source, Stack
from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.roles import Role

ATTENDS = Test(lambda s: s.count_or_zero("attention.head_count_kv") > 0)
_FEEDS = Test(lambda s: s.count_or_zero("feed_forward_length") > 0)


def _lfm2_sizes(config: Config) -> dict[str, Any]:
    layers = range(config.layers)
    if config.has("layer_types"):
        attending = [type != "conv" for type in config.layer_types("conv", "full_attention")]
    else:
        attending = [layer in config.numbers("full_attn_idxs", list(layers)) for layer in layers]
    config.require_layers(any(attending), "attention")
    config.require_layers(not all(attending), "convolution")
    width = config.count("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if config.has("block_ffn_dim_multiplier"):
            unit = config.count("block_multiple_of", 256)
            width = cdiv(int(config.real("block_ffn_dim_multiplier") * width), unit) * unit
    return {
        "num_key_value_heads": tuple(config.kv_heads * flag for flag in attending),
        "intermediate_size": width,
    }


LFM2 = PLAIN.variant(
    "lfm2",
    "lfm2",
    "Lfm2ForCausalLM",
    defaults={
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
    },
    spellings={
        "rms_norm_eps": "norm_eps",
        "intermediate_size": "block_ff_dim",
        "tie_word_embeddings": "tie_embedding",
    },
    derive=_lfm2_sizes,
    stream=Stream(final_norm=Role.EMBEDDING_NORM),
    mixer=Either(ATTENDS, Attention(qk_norm=True, refused_window=True), ShortConvolution()),
    tensors={
        **sources(EMBEDDING_NORM="embedding_norm", ATTN_NORM="operator_norm", FFN_NORM="ffn_norm"),
        **sources("self_attn.", ATTN_Q_NORM="q_layernorm", ATTN_K_NORM="k_layernorm", ATTN_OUTPUT="out_proj"),
        **sources("feed_forward.", FFN_GATE="w1", FFN_UP="w3", FFN_DOWN="w2", ROUTER="gate"),
        **sources("conv.", CONV_IN="in_proj", CONV_OUT="out_proj"),
        Role.CONV: convolution("conv.conv"),
    },
)

_LFM2_EXPERTS = experts("feed_forward.experts", ("w1", "w3", "w2"))

LFM2_MOE = LFM2.variant(
    "lfm2moe",
    "lfm2_moe",
    "Lfm2MoeForCausalLM",
    defaults={
        "block_auto_adjust_ff_dim": False,
        "first_k_dense_replace": 2,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
    },
    spellings={"num_local_experts": "num_experts", "first_k_dense_replace": "num_dense_layers"},
    fixed={"use_expert_bias": True},
    ffn=dense_at_first(Experts(sigmoid=True, correction=True, fixed_norm=True)),
    tensors={
        **_LFM2_EXPERTS,
        Role.EXPERT_DOWN: Scaled(
            _LFM2_EXPERTS[Role.EXPERT_DOWN], lambda c: c.real("routed_scaling_factor", 1.0)
        ),
        Role.ROUTER_CORRECTION: Source("feed_forward.expert_bias", bare=True),
    },
)


MAMBA = PLAIN.variant(
    "mamba",
    "mamba",
    "MambaForCausalLM",
    defaults={
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "state_size": 16,
        "conv_kernel": 4,
    },
    spellings={"rms_norm_eps": "layer_norm_epsilon"},
    fixed={"use_bias": False, "use_conv_bias": True, "hidden_act": "silu"},
    wiring=lambda mixer, ffn: (Sublayer((Normed((mixer,), Role.ATTN_NORM),)),),
    mixer=Mamba(),
    tensors={
        Role.EMBEDDING: FirstOf(Source("embeddings"), Source("embedding")),
        **sources(OUTPUT_NORM="norm_f", ATTN_NORM="norm"),
        **sources("mixer.", SSM_IN="in_proj", SSM_X="x_proj", SSM_DT="dt_proj", SSM_OUT="out_proj"),
        Role.SSM_CONV: convolution("mixer.conv1d"),
        Role.SSM_A: from_a_log(Source("mixer.A_log", bare=True)),
        Role.SSM_SKIP: Source("mixer.D", bare=True),
    },
)

_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}


def _pattern(config: Config) -> str:
    """A letter for each layer: M for Mamba, * for attention, - for a dense block and E for experts."""
    key = next(filter(config.has, ("layers_block_type", "layer_types")), "hybrid_override_pattern")
    kinds = config.values.get(key)
    letters = [_LETTERS.get(str(kind), kind) for kind in kinds] if isinstance(kinds, str | list) else []
    if not letters or not all(letter in _LETTERS.values() for letter in letters):
        raise config.invalid(key, "a kind of block for each layer")
    if "-" in letters and "E" in letters:
        raise config.unsupported(key, "llama.cpp takes dense blocks or experts, but not both.")
    return "".join(letters)


def refuse_limited_dt(config: Config) -> None:
    limits = config.values.get("time_step_limit")
    if limits and (not isinstance(limits, list) or limits[0]):
        raise config.unsupported("time_step_limit", "llama.cpp does not limit dt.")


def _nemotron_sizes(config: Config) -> dict[str, Any]:
    pattern = _pattern(config)
    config.require_layers("*" in pattern, "attention")
    config.require_layers("M" in pattern, "Mamba")
    width = config.count("moe_intermediate_size" if "E" in pattern else "intermediate_size")
    refuse_limited_dt(config)
    return {
        "num_hidden_layers": len(pattern),
        "num_key_value_heads": tuple(config.kv_heads if kind == "*" else 0 for kind in pattern),
        "intermediate_size": tuple(width if kind in "-E" else 0 for kind in pattern),
    }


def _column(rule: Rule) -> Rule:
    return Reshaped(rule, lambda rows, columns: (rows * columns,))


def mamba2_tensors(module: str) -> dict[Role, Rule]:
    return {
        **sources(f"{module}.", SSM_IN="in_proj", SSM_OUT="out_proj"),
        Role.SSM_CONV: convolution(f"{module}.conv1d"),
        Role.SSM_DT_BIAS: Source(f"{module}.dt_bias", bare=True),
        Role.SSM_A: _column(from_a_log(Source(f"{module}.A_log", bare=True))),
        Role.SSM_SKIP: _column(Source(f"{module}.D", bare=True)),
        Role.SSM_NORM: _column(Source(f"{module}.norm")),
    }


def _one_block(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
    return side_by_side(Either(_FEEDS, None, mixer), Either(_FEEDS, ffn))


NEMOTRON_H = PLAIN.variant(
    "nemotron_h",
    "nemotron_h",
    "NemotronHForCausalLM",
    defaults={
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
    },
    spellings={
        "rms_norm_eps": "layer_norm_epsilon",
        "hidden_act": "mlp_hidden_act",
        "conv_kernel": "mamba_d_conv",
        "n_groups": "mamba_n_groups",
        "use_conv_bias": "mamba_conv_bias",
    },
    fixed={"use_bias": False, "use_conv_bias": True, "mamba_hidden_act": "silu"},
    derive=_nemotron_sizes,
    suits=lambda config: "E" not in _pattern(config),
    stream=Stream(both_epsilons=True),
    wiring=_one_block,
    mixer=Either(ATTENDS, Attention(None, any_head_dim=True), Mamba2()),
    ffn=FeedForward("relu2", bias="mlp_bias", gate=None),
    tensors={
        **MAMBA.tensors,
        # Nothing is rotated. llama.cpp's converter pairs them all the same, and adapters must fit its files.
        Role.ATTN_Q: paired(Source("mixer.q_proj")),
        Role.ATTN_K: paired(Source("mixer.k_proj")),
        **sources("mixer.", ATTN_V="v_proj", ATTN_OUTPUT="o_proj"),
        **sources("mixer.", FFN_UP="up_proj", FFN_DOWN="down_proj"),
        **mamba2_tensors("mixer"),
    },
)

_ROUTED = Experts("relu2", gate=None, sigmoid=True, correction=True, stated=True, fixed_scoring=True)

NEMOTRON_H_MOE = NEMOTRON_H.variant(
    "nemotron_h_moe",
    "nemotron_h",
    "NemotronHForCausalLM",
    defaults={"norm_topk_prob": True, "num_experts_per_tok": 2},
    spellings={
        "num_local_experts": "n_routed_experts",
        "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    },
    fixed={"mlp_bias": False},
    suits=PLAIN.suits,
    stream=Stream(both_epsilons=True, centered_drafts=True),
    wiring=depending(IS_MTP_LAYER, sequential(ffn_norms=(Role.ATTN_POST_NORM, None)), _one_block),
    ffn=Sum((_ROUTED, SharedExpert("relu2", gate=None))),
    # An MTP layer is stored as two: its attention, and its experts.
    mtp_layer="mtp.layers.{extra}.",
    mtp_since=NOVEMBER_2026,
    renames={r"^mtp.layers.1.norm\.": "mtp.layers.0.post_norm.", r"^mtp.layers.1\.": "mtp.layers.0."},
    tensors={
        **MTP_TENSORS,
        **sources(ATTN_POST_NORM="post_norm", MTP_HEAD_NORM="final_layernorm"),
        **sources(
            "mixer.", ROUTER="gate", EXPERT_LATENT_DOWN="fc1_latent_proj", EXPERT_LATENT_UP="fc2_latent_proj"
        ),
        **shared_expert("mixer.shared_experts"),
        Role.ROUTER_CORRECTION: Source("mixer.gate.e_score_correction_bias", bare=True),
        **{
            role: FirstOf(Stack(f"mixer.experts.{{}}.{name}"), Source(f"mixer.experts.{name}", bare=True))
            for role, name in ((Role.EXPERT_UP, "up_proj"), (Role.EXPERT_DOWN, "down_proj"))
        },
    },
)


def _granite_sizes(config: Config) -> dict[str, Any]:
    config.require_layers(config.has("layer_types"), "attention")
    attending = [
        _LETTERS[x] == "*" for x in config.layer_types(*(x for x in _LETTERS if _LETTERS[x] in "M*"))
    ]
    config.require_layers(any(attending), "attention")
    config.require_layers(not all(attending), "Mamba")
    refuse_limited_dt(config)
    shared = config.count("shared_intermediate_size")
    routed = bool(config.count_or_zero("num_local_experts"))
    return {
        "num_key_value_heads": tuple(config.kv_heads * flag for flag in attending),
        "mamba_head_dim": 2 * config.count("hidden_size") // config.count("mamba_num_heads"),
        "rotated": config.one_of("position_embedding_type", None, "nope", "rope") == "rope",
        "routed": routed,
        "shared_expert_intermediate_size" if routed else "intermediate_size": shared,
    }


_GRANITE_ATTENTION = Attention(INTERLEAVED, "attention_bias", "attention_bias", stated_scale=True)
_ROTATES = Test(
    lambda s: s.flag(ROPE_SWITCH, True), lambda config: {ROPE_SWITCH: config.flag("rotated")}, "rotated"
)
_GRANITE_SHARED = {
    "GATE": SelectRows(Source("shared_mlp.input_linear"), piece(0, 2)),
    "UP": SelectRows(Source("shared_mlp.input_linear"), piece(1, 2)),
    "DOWN": Source("shared_mlp.output_linear"),
}

GRANITE_HYBRID = GRANITE_MOE.variant(
    "granitehybrid",
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    defaults={
        "conv_kernel": 4,
        "n_groups": 1,
        "ssm_state_size": 256,
        "mamba_num_heads": 128,
        "use_conv_bias": True,
        "shared_intermediate_size": 1024,
    },
    spellings={
        "conv_kernel": "mamba_d_conv",
        "n_groups": "mamba_n_groups",
        "use_conv_bias": "mamba_conv_bias",
        "ssm_state_size": "mamba_d_state",
        "mamba_num_heads": "mamba_n_heads",
    },
    fixed={"mamba_expand": 2, "mamba_proj_bias": False, "use_conv_bias": True},
    derive=_granite_sizes,
    stream=Stream(multipliers=True, optional_rope=True),
    mixer=Either(
        ATTENDS, Either(_ROTATES, _GRANITE_ATTENTION, replace(_GRANITE_ATTENTION, rope=None)), Mamba2()
    ),
    ffn=Either(
        having(Role.ROUTER, "routed"), Sum((GRANITE_MOE.ffn, SharedExpert(optional=True))), FeedForward()
    ),
    tensors={
        **mamba2_tensors("mamba"),
        **{
            Role[f"{block}_{name}"]: rule
            for block in ("FFN", "SHARED")
            for name, rule in _GRANITE_SHARED.items()
        },
    },
    has_experts=None,
)

FAMILIES = LFM2, LFM2_MOE, MAMBA, NEMOTRON_H, NEMOTRON_H_MOE, GRANITE_HYBRID
