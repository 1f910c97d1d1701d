"""Latent attention with something more: an indexer, recurrent layers or a temperature."""

from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.hybrid import ATTENDS
from ggufsmith.arch.families.routed import DEEPSEEK2, DEEPSEEK3, dense_layers
from ggufsmith.arch.family import OCTOBER_2026
from ggufsmith.arch.layouts import experts, from_a_log, shared_expert, sources
from ggufsmith.arch.parts.feed_forward import Experts, SharedExpert, dense_at_first
from ggufsmith.arch.parts.hyper import Averaging, MixedStreams, hyper_connected
from ggufsmith.arch.parts.indexer import PooledIndexer, TokenIndexer
from ggufsmith.arch.parts.latent import LatentAttention
from ggufsmith.arch.parts.recurrent import KimiDelta
from ggufsmith.arch.parts.rope import rope_parameters
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.wiring import Either, Normed
from ggufsmith.arch.transforms import FirstOf, Reshaped, Source
from ggufsmith.formats.roles import Role

_UNGROUPED = {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}


def _dense_layers(config: Config) -> dict[str, Any]:
    return dense_layers(config) if config.has("mlp_layer_types") else {}


def _indexer_types(config: Config) -> Any:
    pattern = config.values.get("index_topk_pattern")
    if isinstance(pattern, str):
        return [{"F": "full", "S": "shared"}.get(letter) for letter in pattern]
    every = config.count("index_topk_freq", 1)
    skipped = config.count_or_zero("index_skip_topk_offset")
    return pattern or ["shared" if max(i - skipped + 1, 0) % every else "full" for i in range(config.layers)]


def _glm_dsa(config: Config) -> dict[str, Any]:
    config.count("q_lora_rank")
    rope_parameters(config).one_of("partial_rotary_factor", 1)
    types = config.values.get("indexer_types") or _indexer_types(config)
    return _dense_layers(config) | {"indexer_types": types, "indexer_bias": True}


GLM_DSA = DEEPSEEK3.variant(
    "glm-dsa",
    "glm_moe_dsa",
    "GlmMoeDsaForCausalLM",
    defaults={
        **_UNGROUPED,
        "max_position_embeddings": 202752,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 32,
        "index_skip_topk_offset": 2,
    },
    derive=_glm_dsa,
    mixer=LatentAttention(indexer=TokenIndexer(), plain_at=()),
    tensors={
        **sources("self_attn.indexer.", INDEXER_Q_UP="wq_b", INDEXER_K="wk", INDEXER_K_NORM="k_norm"),
        **sources("self_attn.indexer.", INDEXER_WEIGHTS="weights_proj"),
    },
    mtp_since="",
    since=OCTOBER_2026,
)


def _deepseek32(config: Config) -> dict[str, Any]:
    config.count("q_lora_rank")
    rope_parameters(config).one_of("partial_rotary_factor", 1)
    return _dense_layers(config) | {"indexer_bias": True}


DEEPSEEK32 = GLM_DSA.variant(
    "deepseek32",
    "deepseek_v32",
    "DeepseekV32ForCausalLM",
    defaults={**DEEPSEEK3.defaults, "max_position_embeddings": 163840, "index_n_heads": 64},
    derive=_deepseek32,
    mixer=LatentAttention(indexer=TokenIndexer(may_share=False, neox=True), plain_at=()),
)


def _mistral4(config: Config) -> dict[str, Any]:
    """Its `partial_rotary_factor` is of the whole head, and only repeats qk_rope_head_dim."""
    rope = rope_parameters(config)
    rotated = config.count("qk_rope_head_dim")
    rope.one_of("partial_rotary_factor", rotated / (rotated + config.count("qk_nope_head_dim")))
    return {"rope_scaling": {**rope.values, "partial_rotary_factor": 1}}


_YARN_128 = {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 8192}

MISTRAL4 = DEEPSEEK2.variant(
    "mistral4",
    "mistral4",
    "Mistral4ForCausalLM",
    defaults={
        **{
            "max_position_embeddings": 1 << 20,
            "q_lora_rank": 1024,
            "kv_lora_rank": 256,
            "qk_nope_head_dim": 64,
        },
        **{"n_shared_experts": 1, "num_experts_per_tok": 4, "norm_topk_prob": True},
        "rope_parameters": _YARN_128 | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    },
    derive=_mistral4,
    mixer=LatentAttention(tempered=True),
    ffn=dense_at_first(Experts(stated=True, ranks_groups_by_one=False), SharedExpert(counted=True)),
    mtp_layer=None,
)

_LINEAR = {"head_dim": "head_dim", "num_heads": "num_heads", "short_conv_kernel_size": "conv_kernel_dim"}


def _kimi_linear(config: Config) -> dict[str, Any]:
    linear = Config(config.label, config.section("linear_attn_config"))
    layers = range(config.layers)
    if config.has("layer_types"):
        attending = [x == "full_attention" for x in config.layer_types("linear_attention", "full_attention")]
    else:
        listed = linear.numbers("full_attn_layers", [layer + 1 for layer in layers[4::4]])
        attending = [layer + 1 in listed for layer in layers]
    config.require_layers(any(attending), "attention")
    config.require_layers(not all(attending), "recurrent")
    sizes = {f"linear_{ours}": linear.count(key) for key, ours in _LINEAR.items() if linear.has(key)}
    unrotated = {"rope_scaling": None, "rope_parameters": None}
    return _dense_layers(config) | sizes | unrotated | {"latent_heads": tuple(map(int, attending))}


_MOE = "block_sparse_moe"
_KIMI_MLP = {
    **sources(f"{_MOE}.", FFN_GATE="gate_proj", FFN_UP="up_proj", FFN_DOWN="down_proj", ROUTER="gate"),
    **shared_expert(f"{_MOE}.shared_experts"),
    Role.ROUTER_CORRECTION: Source(f"{_MOE}.gate.e_score_correction_bias", bare=True),
}

KIMI_LINEAR = DEEPSEEK3.variant(
    "kimi-linear",
    "kimi_linear",
    "KimiLinearForCausalLM",
    defaults={
        **_UNGROUPED,
        "max_position_embeddings": 1 << 20,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 2.446,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    spellings={
        "max_position_embeddings": "model_max_length",
        "norm_topk_prob": "moe_renormalize",
        "n_group": "num_expert_group",
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "num_experts_per_token",
        "n_shared_experts": "num_shared_experts",
    },
    fixed={"q_lora_rank": None, "moe_router_activation_func": "sigmoid", "mla_use_nope": True},
    derive=_kimi_linear,
    stream=Stream(head="own"),
    mixer=Either(ATTENDS, LatentAttention(rotated=False), KimiDelta()),
    ffn=dense_at_first(
        Experts(sigmoid=True, stated=True, correction=True, fixed_norm=True), SharedExpert(counted=True)
    ),
    tensors={
        **{role: FirstOf(rule, DEEPSEEK3.tensors[role]) for role, rule in _KIMI_MLP.items()},
        **experts("mlp.experts", ("w1", "w3", "w2"), singly=f"{_MOE}.experts"),
        **sources("self_attn.", SSM_Q_CONV="q_conv1d", SSM_K_CONV="k_conv1d", SSM_V_CONV="v_conv1d"),
        **sources("self_attn.", SSM_F_DOWN="f_a_proj", SSM_F_UP="f_b_proj", SSM_BETA="b_proj"),
        **sources("self_attn.", SSM_GATE="g_a_proj", SSM_GATE_UP="g_b_proj", SSM_NORM="o_norm"),
        Role.SSM_DT_BIAS: Source("self_attn.dt_bias", bare=True),
        Role.SSM_A: from_a_log(
            Reshaped(Source("self_attn.A_log", bare=True), lambda heads, one: (1, 1, heads, 1))
        ),
    },
    renames={r"forget_gate\.": ""},
    mtp_layer=None,
)


def _glm5_next(config: Config) -> dict[str, Any]:
    layers = range(config.layers)
    kinds = "linear_attention", "indexed_attention", "full_attention"
    types = config.layer_types(*kinds) if config.has("layer_types") else [kinds[i % 4 == 3] for i in layers]
    attending = ["linear_attention" if type == kinds[0] else "full_attention" for type in types]
    bound = config.section("linear_attn_config").get("gate_lower_bound", config.values["linear_lower_bound"])
    return (
        _glm_dsa(config)
        | _kimi_linear(config.plus({"layer_types": attending}))
        | {"linear_lower_bound": bound}
    )


_CONNECTIONS = [Role(f"hc_{side}_{name}") for side in ("attn", "ffn") for name in ("fn", "base", "scale")]

GLM5_NEXT = GLM_DSA.variant(
    "glm5-next",
    "glm5_next_text",
    "Glm5NextForConditionalGeneration",
    defaults={
        **{
            "max_position_embeddings": 1 << 20,
            "q_lora_rank": 1536,
            "qk_nope_head_dim": 256,
            "qk_rope_head_dim": 0,
        },
        **{
            "linear_head_dim": 128,
            "linear_num_heads": 64,
            "linear_conv_kernel_dim": 4,
            "linear_lower_bound": -5.0,
        },
        **{"hc_count": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "swiglu_limit": 10.0, "index_kpool": 16},
    },
    spellings={"hc_count": "hc_mult"},
    fixed={"hc_count": 4, "qk_rope_head_dim": 0},
    derive=_glm5_next,
    more_keys=lambda config: {"attention.layer_norm_epsilon": 1e-6},  # of the indexer's keys
    stream=Stream(head="own"),
    wiring=lambda mixer, ffn: hyper_connected(
        MixedStreams, Normed((mixer,), Role.ATTN_NORM), Normed((ffn,), Role.FFN_NORM), end=Averaging()
    ),
    mixer=Either(
        ATTENDS,
        LatentAttention(rotated=False, indexer=PooledIndexer(), plain_at=(), own_epsilon=False),
        KimiDelta(bounded=True),
    ),
    ffn=dense_at_first(
        Experts("limited", sigmoid=True, stated=True, correction=True),
        SharedExpert("limited", counted=True),
        activation="limited",
    ),
    tensors={
        **{role: rule for role, rule in KIMI_LINEAR.tensors.items() if role.startswith("ssm_")},
        **{role: Source(role, bare=True) for role in _CONNECTIONS},
        Role.SSM_A: from_a_log(Source("self_attn.A_log", bare=True)),
        Role.INDEXER_COMPRESSOR_GATE: Source("self_attn.indexer.index_kpool_compress_gate", bare=True),
        Role.INDEXER_COMPRESSOR_APE: Source("self_attn.indexer.index_kpool_compress_ape", bare=True),
    },
    renames=KIMI_LINEAR.renames,
    mtp_layer=None,
)

FAMILIES = GLM_DSA, DEEPSEEK32, MISTRAL4, KIMI_LINEAR, GLM5_NEXT
