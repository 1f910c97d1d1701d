"""Families whose attention has a matrix of its own to gate its result: Muse Glimmer, Laguna and LFM3."""

from dataclasses import replace
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.hybrid import ATTENDS, LFM2
from ggufsmith.arch.families.llama import INTERLEAVED, LLAMA, PLAIN
from ggufsmith.arch.families.routed import dense_layers
from ggufsmith.arch.family import NOVEMBER_2026, OCTOBER_2026
from ggufsmith.arch.layouts import plus_one, shared_expert, sources
from ggufsmith.arch.parts.attention import Attention, OutputGate
from ggufsmith.arch.parts.feed_forward import Experts, SharedExpert, dense_at_first
from ggufsmith.arch.parts.recurrent import ShortConvolution
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.window import Window
from ggufsmith.arch.parts.wiring import SANDWICH, Either, depending, having, sequential
from ggufsmith.arch.transforms import Filled, FirstOf, Source
from ggufsmith.formats.roles import Role

_GATED = Attention(any_head_dim=True, qk_norm=True, output_gate=OutputGate())
_SLIDING = "sliding_attention"
_FULL = "full_attention"


def _glimmer(config: Config) -> dict[str, Any]:
    usual = [_SLIDING if (config.layers - 1 - layer) % 4 else _FULL for layer in range(config.layers)]
    types = config.layer_types(_SLIDING, _FULL) if config.has("layer_types") else usual
    rotated = config.numbers("layer_rope_theta", [int(type == _SLIDING) for type in usual])
    if [bool(base) for base in rotated] != [type == _SLIDING for type in types]:
        raise config.unsupported(
            "layer_rope_theta", "llama.cpp rotates in the sliding layers, and no others."
        )
    return {"layer_types": types}


MUSE_GLIMMER = LLAMA.variant(
    "muse-glimmer",
    "muse_glimmer_text",
    "MuseGlimmerForConditionalGeneration",
    defaults={
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
        "head_dim": 128,
        "num_key_value_heads": 2,
        "final_logit_softcapping": 20.0,
        "logit_scale": 26**-0.5,
    },
    spellings={"logit_scale": "output_multiplier", "hidden_act": "hidden_activation"},
    fixed={"attention_bias": False, "post_norm_eps": 1e-8},
    derive=_glimmer,
    stream=Stream(plain_embedding_norm=True, scaled_logits=True, head="own", softcap=30.0),
    wiring=sequential(*SANDWICH, after_epsilon=1e-8),
    mixer=replace(_GATED, rope=replace(INTERLEAVED, scalings=()), window=Window(4, "alone", listed=True)),
    ffn=PLAIN.ffn,
    tensors={
        Role.ATTN_NORM: plus_one("input_layernorm"),
        Role.ATTN_POST_NORM: plus_one("post_attention_layernorm"),
        Role.FFN_NORM: plus_one("pre_feedforward_layernorm"),
        Role.FFN_POST_NORM: plus_one("post_feedforward_layernorm"),
        Role.ATTN_Q_NORM: Filled(lambda config: config.real("qk_scale_factor", 3.87)),
        Role.ATTN_K_NORM: Filled(lambda config: 1),
        Role.ATTN_GATE: Source("self_attn.gate_proj"),
    },
    since=OCTOBER_2026,
)


def _laguna(config: Config) -> dict[str, Any]:
    heads = config.numbers("num_attention_heads_per_layer", [config.heads] * config.layers)
    if len(heads) != config.layers or not all(type(count) is int and count for count in heads):
        raise config.invalid("num_attention_heads_per_layer", "a count for each layer")
    return {
        **dense_layers(config),
        "heads_by_layer": tuple(heads),
        "layer_types": config.values.get("layer_types") or [_FULL] * config.layers,
        "gate_per_head": config.one_of("gating", True, False, "per-head", "per-element")
        in (True, "per-head"),
        "norm_topk_prob": True,
    }


_LAGUNA_SHARED = [shared_expert(f"mlp.{name}") for name in ("shared_expert", "shared_experts")]

LAGUNA = PLAIN.variant(
    "laguna",
    "laguna",
    "LagunaForCausalLM",
    defaults={
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "rope_parameters": {_FULL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5}},
    },
    spellings={"num_local_experts": "num_experts", "routed_scaling_factor": "moe_routed_scaling_factor"},
    fixed={
        "attention_bias": False,
        "moe_router_logit_softcapping": 0,
        "moe_apply_router_weight_on_input": False,
    },
    derive=_laguna,
    mixer=replace(
        _GATED,
        rope=Rope(partial=True, stated_ramp=True),
        window=Window(4, "none", optional=True, full_first=True, own_size=True),
        output_gate=OutputGate("softplus", "gate_per_head"),
    ),
    ffn=dense_at_first(
        Experts(sigmoid=True, stated=True, correction=True), SharedExpert(like_the_routed=True)
    ),
    tensors={
        **{role: FirstOf(*(names[role] for names in _LAGUNA_SHARED)) for role in _LAGUNA_SHARED[0]},
        Role.ATTN_GATE: Source("self_attn.g_proj"),
        Role.ROUTER_CORRECTION: FirstOf(
            *(Source(f"mlp.{module}.e_score_correction_bias", bare=True) for module in ("experts", "gate"))
        ),
    },
    since=OCTOBER_2026,
)


def _lfm3(config: Config) -> dict[str, Any]:
    usual = [
        (_SLIDING if layer else "conv", "conv", _FULL, "conv")[layer % 4] for layer in range(config.layers)
    ]
    types = config.layer_types("conv", _SLIDING, _FULL) if config.has("layer_types") else usual
    config.require_layers("conv" in types, "convolution")
    return {
        "layer_types": types,
        "num_key_value_heads": tuple(config.kv_heads * (x != "conv") for x in types),
    }


_LFM3_ATTENTION = replace(
    _GATED,
    rope=Rope(scalings=("proportional",), needs_table=True),
    window=Window(0, "none", listed=True),
    output_gate=OutputGate(per_head=True),
)

LFM3 = LFM2.variant(
    "lfm3",
    "lfm3",
    "Lfm3ForCausalLM",
    defaults={
        "conv_L_cache": 7,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "sliding_window": 256,
        "use_sandwich_norm": True,
        "rope_parameters": {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
    },
    fixed={"attention_bias": False, "use_attention_gate": True},
    derive=_lfm3,
    stream=Stream(),
    wiring=depending(having(Role.ATTN_POST_NORM, "use_sandwich_norm"), sequential(*SANDWICH), sequential()),
    mixer=Either(ATTENDS, _LFM3_ATTENTION, ShortConvolution()),
    tensors={
        **sources(
            OUTPUT_NORM="embedding_norm", ATTN_POST_NORM="post_operator_norm", FFN_POST_NORM="post_ffn_norm"
        ),
        **sources("self_attn.", ATTN_Q_NORM="q_norm", ATTN_K_NORM="k_norm", ATTN_OUTPUT="o_proj"),
        Role.ATTN_GATE: FirstOf(Source("self_attn.gate_proj"), Source("self_attn.g_proj")),
    },
    since=NOVEMBER_2026,
)

FAMILIES = MUSE_GLIMMER, LAGUNA, LFM3
