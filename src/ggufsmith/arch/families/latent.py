"""Latent attention with something more: GLM 5's indexer, and Kimi Linear's recurrent layers."""

from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.hybrid import ATTENDS
from ggufsmith.arch.families.routed import DEEPSEEK3, dense_layers
from ggufsmith.arch.family import OCTOBER_2026
from ggufsmith.arch.layouts import experts, from_a_log, shared_expert, sources
from ggufsmith.arch.parts.feed_forward import Experts, SharedExpert, dense_at_first
from ggufsmith.arch.parts.indexer import TokenIndexer
from ggufsmith.arch.parts.latent import LatentAttention
from ggufsmith.arch.parts.recurrent import KimiDelta
from ggufsmith.arch.parts.rope import rope_parameters
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.wiring import Either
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

FAMILIES = GLM_DSA, KIMI_LINEAR
