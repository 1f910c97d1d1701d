"""DeepSeek, GLM and gpt-oss."""

from dataclasses import replace
from typing import Any

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.llama import PLAIN
from ggufsmith.arch.family import NOVEMBER_2026
from ggufsmith.arch.layouts import shared_expert, sources
from ggufsmith.arch.parts.attention import Attention
from ggufsmith.arch.parts.feed_forward import Experts, SharedExpert, dense_at_first
from ggufsmith.arch.parts.latent import LatentAttention
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.window import Window
from ggufsmith.arch.parts.wiring import sequential
from ggufsmith.arch.transforms import FirstOf, Reshaped, Rule, SelectRows, Source, Transposed
from ggufsmith.arch.views import Order
from ggufsmith.formats.blocks import MXFP4
from ggufsmith.formats.roles import Role

_COUNT = {"num_local_experts": "n_routed_experts"}
_SHARED = shared_expert("mlp.shared_experts")
_CORRECTION = {Role.ROUTER_CORRECTION: Source("mlp.gate.e_score_correction_bias", bare=True)}
MTP_TENSORS = {
    **sources(MTP_PROJECTION="eh_proj", MTP_TOKEN_NORM="enorm", MTP_STATE_NORM="hnorm"),
    **sources(MTP_EMBEDDING="embed_tokens", MTP_HEAD_NORM="shared_head.norm", MTP_HEAD="shared_head.head"),
}
_SOFTMAX = Experts(stated=True, correction="corrected")
_SIGMOID = dense_at_first(replace(_SOFTMAX, sigmoid=True), SharedExpert(counted=True))
_SIGMOID_DEFAULTS = {
    "corrected": True,
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
}


def _of_each_head(*, keys: bool) -> Rule:
    """The key or the value rows of kv_b_proj, in which each head has its keys and then its values."""

    def select(config: Config, rows: int) -> tuple[int, Order]:
        plain = config.count("qk_nope_head_dim")
        stored = np.arange(config.heads * (plain + config.count("v_head_dim"))).reshape(config.heads, -1)
        return stored.size, (stored[:, :plain] if keys else stored[:, plain:]).ravel()

    return Reshaped(
        SelectRows(Source("self_attn.kv_b_proj"), select), lambda heads, size, rank: (heads * size, rank)
    )


def _second_routing(config: Config) -> dict[str, Any]:
    config.one_of("norm_topk_prob", False)
    if config.one_of("topk_method", "greedy", "group_limited_greedy") == "greedy":
        return {"n_group": 1, "topk_group": 1}
    return {}


DEEPSEEK2 = PLAIN.variant(
    "deepseek2",
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    defaults={
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "n_shared_experts": 2,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    },
    spellings=_COUNT,
    fixed={"attention_bias": False, "mlp_bias": False, "rope_interleave": True},
    derive=_second_routing,
    mixer=LatentAttention(),
    ffn=dense_at_first(_SOFTMAX, SharedExpert(counted=True)),
    tensors={
        **sources(
            "self_attn.", LATENT_Q_DOWN="q_a_proj", LATENT_Q_NORM="q_a_layernorm", LATENT_Q_UP="q_b_proj"
        ),
        **sources("self_attn.", LATENT_DOWN="kv_a_proj_with_mqa", LATENT_NORM="kv_a_layernorm"),
        Role.LATENT_K: Transposed(_of_each_head(keys=True)),
        Role.LATENT_V: _of_each_head(keys=False),
        **_SHARED,
        **_CORRECTION,
        **MTP_TENSORS,
    },
    mtp_layer="layers.{layer}.",
    mtp_since=NOVEMBER_2026,
)

DEEPSEEK3 = DEEPSEEK2.variant(
    "deepseek2",
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    defaults={
        **_SIGMOID_DEFAULTS,
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
    },
    derive=PLAIN.derive,
    ffn=_SIGMOID,
)


def dense_layers(config: Config) -> dict[str, Any]:
    kinds = config.values.get("mlp_layer_types") or ["dense"] + ["sparse"] * (config.layers - 1)
    dense = kinds.count("dense")
    if kinds != ["dense"] * dense + ["sparse"] * (config.layers - dense):
        raise config.unsupported("mlp_layer_types", "llama.cpp needs the dense layers first.")
    return {"first_k_dense_replace": dense}


GLM4_MOE_LITE = DEEPSEEK3.variant(
    "deepseek2",
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    defaults={
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
        "num_experts_per_tok": 4,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
    },
    derive=dense_layers,
)

_POST_ATTENTION = sequential(ffn_norms=(Role.ATTN_POST_NORM, None))

GLM4_MOE = PLAIN.variant(
    "glm4moe",
    "glm4_moe",
    "Glm4MoeForCausalLM",
    defaults={
        **_SIGMOID_DEFAULTS,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "num_key_value_heads": 8,
        "first_k_dense_replace": 1,
    },
    spellings=_COUNT,
    wiring=_POST_ATTENTION,
    mixer=Attention(Rope(partial=True), bias="attention_bias", any_head_dim=True, qk_norm="use_qk_norm"),
    ffn=_SIGMOID,
    tensors={
        **sources(ATTN_POST_NORM="post_attention_layernorm"),
        **MTP_TENSORS,
        **_SHARED,
        **_CORRECTION,
    },
    mtp_layer="layers.{layer}.",
)


def _oss_experts(name: str) -> Rule:
    """gpt-oss's experts, which are stored in MXFP4 blocks, or as floats of [experts, inputs, outputs]."""
    name = f"mlp.experts.{name}"
    return FirstOf(Transposed(Source(name, bare=True)), Source(f"{name}_blocks", bare=True))


def _alternate(first: int) -> Rule:
    return SelectRows(
        _oss_experts("gate_up_proj"), lambda config, rows: (2 * rows, np.arange(first, 2 * rows, 2))
    )


_YARN_32 = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}

GPT_OSS = PLAIN.variant(
    "gpt-oss",
    "gpt_oss",
    "GptOssForCausalLM",
    defaults={
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "head_dim": 64,
        "sliding_window": 128,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 4,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN_32,
    },
    fixed={"attention_bias": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    derive=lambda c: {
        "moe_intermediate_size": c.count("intermediate_size"),
        "sliding_window": c.count("sliding_window"),
    },
    stream=Stream(head="own"),
    wiring=_POST_ATTENTION,
    mixer=Attention(bias=True, output_bias=True, any_head_dim=True, sinks=True, window=Window(2)),
    ffn=Experts("clamped", bias=True),
    tensors={
        **sources(ATTN_POST_NORM="post_attention_layernorm", ROUTER="mlp.router"),
        Role.ATTN_SINKS: Source("self_attn.sinks", bare=True),
        Role.EXPERT_GATE: _alternate(0),
        Role.EXPERT_UP: _alternate(1),
        Role.EXPERT_DOWN: _oss_experts("down_proj"),
    },
    carried=MXFP4,
)

FAMILIES = DEEPSEEK2, DEEPSEEK3, GLM4_MOE_LITE, GLM4_MOE, GPT_OSS
