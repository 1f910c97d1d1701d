"""Llama, and the families that differ little from it."""

from dataclasses import replace

from ggufsmith.arch.config import Config
from ggufsmith.arch.family import Family
from ggufsmith.arch.layouts import experts, paired, piece, sources
from ggufsmith.arch.parts.attention import Attention, TemperedAttention
from ggufsmith.arch.parts.feed_forward import Experts, FeedForward
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import LAYER_NORMED, Stream
from ggufsmith.arch.parts.window import Window, all_slide, by_layer_types
from ggufsmith.arch.parts.wiring import SANDWICH, Either, Test, depending, having, sequential, side_by_side
from ggufsmith.arch.transforms import FirstOf, SelectRows, Source, Stack
from ggufsmith.formats.roles import Role

# The layout that most families share. llama.cpp uses NeoX RoPE, as transformers does.
PLAIN = Family(
    "",
    "",
    "",
    mixer=Attention(),
    ffn=FeedForward(),
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    tensors={
        **sources(EMBEDDING="embed_tokens", OUTPUT_NORM="norm", OUTPUT="lm_head"),
        **sources(ATTN_NORM="input_layernorm", FFN_NORM="post_attention_layernorm"),
        **sources("self_attn.", ATTN_Q="q_proj", ATTN_K="k_proj", ATTN_V="v_proj", ATTN_OUTPUT="o_proj"),
        **sources("self_attn.", ATTN_Q_NORM="q_norm", ATTN_K_NORM="k_norm"),
        **sources("mlp.", FFN_GATE="gate_proj", FFN_UP="up_proj", FFN_DOWN="down_proj", ROUTER="gate"),
        **experts("mlp.experts"),
    },
)

INTERLEAVED = Rope(neox=False)
_ROPE = replace(INTERLEAVED, scalings=("linear", "yarn", "llama3", "longrope"))
_ATTENTION = Attention(_ROPE, bias="attention_bias", output_bias="attention_bias", any_head_dim=True)

LLAMA = PLAIN.variant(
    "llama",
    "llama",
    "LlamaForCausalLM",
    mixer=_ATTENTION,
    ffn=FeedForward(bias="mlp_bias"),
    tensors={
        Role.ATTN_Q: paired(Source("self_attn.q_proj")),
        Role.ATTN_K: paired(Source("self_attn.k_proj")),
    },
    has_experts=False,
)

MISTRAL = LLAMA.variant(
    "llama",
    "mistral",
    "MistralForCausalLM",
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    mixer=replace(_ATTENTION, ignored_window=by_layer_types(lambda config, layer: True)),
)

MIXTRAL = MISTRAL.variant(
    "llama",
    "mixtral",
    "MixtralForCausalLM",
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    mixer=replace(_ATTENTION, ignored_window=all_slide),
    ffn=Experts(own_width=False),
    tensors={
        Role.ROUTER: FirstOf(Source("block_sparse_moe.gate"), Source("mlp.gate")),
        **experts("mlp.experts", ("w1", "w3", "w2"), singly="block_sparse_moe.experts"),
    },
    has_experts=True,
)

_YARN_16 = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}

MISTRAL3 = MISTRAL.variant(
    "mistral3",
    "ministral3",
    "Ministral3ForCausalLM",
    defaults={
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "head_dim": 128,
        "sliding_window": None,
        "rope_parameters": _YARN_16 | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    },
    mixer=TemperedAttention(
        replace(_ROPE, damping_unit=1, stated_ramp=True), any_head_dim=True, ignored_window=all_slide
    ),
)

GRANITE = LLAMA.variant(
    "granite",
    "granite",
    "GraniteForCausalLM",
    defaults=dict.fromkeys(
        ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0
    ),
    stream=Stream(multipliers=True),
    mixer=replace(_ATTENTION, stated_scale=True),
)

_GRANITE_FUSED = FirstOf(
    Source("block_sparse_moe.input_linear"), Source("block_sparse_moe.experts.gate_up_proj", bare=True)
)

GRANITE_MOE = GRANITE.variant(
    "granitemoe",
    "granitemoe",
    "GraniteMoeForCausalLM",
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
    ffn=Experts(own_width=False),
    tensors={
        Role.ROUTER: FirstOf(Source("block_sparse_moe.router.layer"), Source("block_sparse_moe.router")),
        Role.EXPERT_GATE: SelectRows(_GRANITE_FUSED, piece(0, 2)),
        Role.EXPERT_UP: SelectRows(_GRANITE_FUSED, piece(1, 2)),
        Role.EXPERT_DOWN: FirstOf(
            Source("block_sparse_moe.output_linear"), Source("block_sparse_moe.experts.down_proj", bare=True)
        ),
    },
    has_experts=True,
)


def every_fourth_unrotated(config: Config) -> dict[str, int]:
    rotated = [int((layer + 1) % 4 > 0) for layer in range(config.layers)]
    if not config.has("no_rope_layers"):
        config.one_of("no_rope_layer_interval", 4)
    elif config.numbers("no_rope_layers")[: config.layers] != rotated:
        raise config.unsupported("no_rope_layers", "llama.cpp leaves RoPE out of every fourth layer.")
    return {}


_SMOL = Attention(INTERLEAVED, bias="attention_bias", any_head_dim=True)

SMOLLM3 = LLAMA.variant(
    "smollm3",
    "smollm3",
    "SmolLM3ForCausalLM",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
    },
    fixed={"attention_bias": False, "mlp_bias": False},
    mixer=Either(
        Test(lambda s: (s.layer + 1) % 4 == 0, every_fourth_unrotated),
        replace(_SMOL, rope=None, ignored_window=by_layer_types(lambda config, layer: layer % 4 == 3)),
        _SMOL,
    ),
)

OLMO2 = PLAIN.variant(
    "olmo2",
    "olmo2",
    "Olmo2ForCausalLM",
    defaults={"rms_norm_eps": 1e-5},
    fixed={"attention_bias": False},
    stream=Stream(head="own"),
    wiring=sequential((None, Role.ATTN_POST_NORM), (None, Role.FFN_POST_NORM)),
    mixer=Attention(qk_norm=True, norm_span="all", window=Window(4, rope="base", optional=True)),
    derive=lambda config: {"sliding_window": None},
    tensors=sources(ATTN_POST_NORM="post_attention_layernorm", FFN_POST_NORM="post_feedforward_layernorm"),
)

OLMO3 = OLMO2.variant(
    "olmo2",
    "olmo3",
    "Olmo3ForCausalLM",
    defaults={"rope_theta": 5e5, "sliding_window": 4096},
    derive=PLAIN.derive,
)

PHI3 = PLAIN.variant(
    "phi3",
    "phi3",
    "Phi3ForCausalLM",
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    mixer=Attention(Rope(partial=True, scalings=("longrope",)), fused=True, ignored_window=all_slide),
    ffn=FeedForward(fused=True),
    tensors=sources(ATTN_QKV="self_attn.qkv_proj", FFN_UP="mlp.gate_up_proj"),
)

STABLELM = PLAIN.variant(
    "stablelm",
    "stablelm",
    "StableLmForCausalLM",
    defaults={
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.25,
        "num_key_value_heads": 32,
    },
    spellings={"rms_norm_eps": "layer_norm_eps"},
    derive=lambda config: {"sequential": not config.flag("use_parallel_residual")},
    stream=replace(LAYER_NORMED, head="own"),
    wiring=depending(having(Role.FFN_NORM, "sequential"), sequential(), side_by_side),
    mixer=Attention(Rope(partial=True), bias="use_qkv_bias", qk_norm="qk_layernorm", norm_span="each"),
    tensors={
        Role.ATTN_Q_NORM: Stack("self_attn.q_layernorm.norms.{}"),
        Role.ATTN_K_NORM: Stack("self_attn.k_layernorm.norms.{}"),
    },
)

SEED_OSS = PLAIN.variant(
    "seed_oss",
    "seed_oss",
    "SeedOssForCausalLM",
    defaults={
        "max_position_embeddings": 524288,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "attention_bias": True,
    },
    fixed={"attention_out_bias": False, "mlp_bias": False},
    wiring=sequential(ffn_norms=(Role.ATTN_POST_NORM, None)),
    mixer=Attention(bias="attention_bias", any_head_dim=True),
    tensors=sources(ATTN_POST_NORM="post_attention_layernorm"),
)

GLM4 = PLAIN.variant(
    "glm4",
    "glm4",
    "Glm4ForCausalLM",
    defaults={
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1.5625e-7,
        "partial_rotary_factor": 0.5,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "attention_bias": True,
    },
    wiring=sequential(*SANDWICH),
    mixer=Attention(replace(INTERLEAVED, partial=True), bias="attention_bias", any_head_dim=True),
    ffn=FeedForward(fused=True),
    tensors=sources(
        ATTN_POST_NORM="post_self_attn_layernorm",
        FFN_POST_NORM="post_mlp_layernorm",
        FFN_UP="mlp.gate_up_proj",
    ),
)

COHERE2 = PLAIN.variant(
    "cohere2",
    "cohere2",
    "Cohere2ForCausalLM",
    defaults={
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
        "logit_scale": 0.0625,
        "tie_word_embeddings": True,
    },
    spellings={"rms_norm_eps": "layer_norm_eps"},
    fixed={"attention_bias": False, "tie_word_embeddings": True},
    stream=Stream(centered=True, scaled_logits=True, head="tied"),
    wiring=side_by_side,
    mixer=Attention(INTERLEAVED, window=Window(4, rope="alone")),
)

FAMILIES: tuple[Family, ...] = (
    LLAMA,
    MISTRAL,
    MIXTRAL,
    MISTRAL3,
    GRANITE,
    GRANITE_MOE,
    SMOLLM3,
    OLMO2,
    OLMO3,
    PHI3,
    STABLELM,
)
FAMILIES += SEED_OSS, GLM4, COHERE2
