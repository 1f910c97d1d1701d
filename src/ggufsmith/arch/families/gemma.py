"""Gemma 1 to 4."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.llama import PLAIN
from ggufsmith.arch.layouts import experts, plus_one, sources
from ggufsmith.arch.parts.attention import Attention, SharingAttention
from ggufsmith.arch.parts.base import Part
from ggufsmith.arch.parts.feed_forward import Experts, FeedForward, LayerInput
from ggufsmith.arch.parts.pooling import DenseModules
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.window import SymmetricWindow, Window
from ggufsmith.arch.parts.wiring import Either, Normed, Sublayer, Sum, having, sequential
from ggufsmith.arch.transforms import Scaled, Source
from ggufsmith.formats.roles import Role

_DEFAULTS = {"max_position_embeddings": 8192, "head_dim": 256, "tie_word_embeddings": True}
_NORMS = {
    Role.OUTPUT_NORM: "norm",
    Role.ATTN_NORM: "input_layernorm",
    Role.ATTN_POST_NORM: "post_attention_layernorm",
    Role.FFN_NORM: "pre_feedforward_layernorm",
    Role.FFN_POST_NORM: "post_feedforward_layernorm",
    Role.ATTN_K_NORM: "self_attn.k_norm",
}
_PLUS_ONE = {role: plus_one(module) for role, module in _NORMS.items()}

GEMMA = PLAIN.variant(
    "gemma",
    "gemma",
    "GemmaForCausalLM",
    defaults=_DEFAULTS | {"num_key_value_heads": 16},
    fixed={"attention_bias": False, "use_bidirectional_attention": False},
    stream=Stream(root_scaled=True, head="tied"),
    mixer=Attention(any_head_dim=True),
    ffn=FeedForward("gelu"),
    tensors=_PLUS_ONE | {Role.FFN_NORM: plus_one("post_attention_layernorm")},
)


def _query_factor(widely_scaled_at: int) -> Callable[[Config], float]:
    """The factor that is folded into the queries, since llama.cpp has no key for the scale of the scores."""

    def factor(c: Config) -> float:
        size = c.count("hidden_size") // c.heads if c.layers == widely_scaled_at else c.head_dim
        return float((size / c.real("query_pre_attn_scalar", 256.0)) ** 0.5)

    return factor


def _second(config: Config) -> dict[str, Any]:
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if not config.has(key):
            raise config.unsupported(key, "llama.cpp always caps this family's scores and logits.")
    return {"sliding_window": config.count("sliding_window")}


GEMMA2 = GEMMA.variant(
    "gemma2",
    "gemma2",
    "Gemma2ForCausalLM",
    defaults={
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    spellings={"hidden_act": "hidden_activation"},
    derive=_second,
    stream=Stream(root_scaled=True, head="tied", softcap=30.0, always_capped=True),
    wiring=sequential((Role.ATTN_NORM, Role.ATTN_POST_NORM), (Role.FFN_NORM, Role.FFN_POST_NORM)),
    mixer=Attention(any_head_dim=True, window=Window(2, size=4096), softcap=50.0, widely_scaled_at=46),
    tensors=_PLUS_ONE | {Role.ATTN_Q: Scaled(Source("self_attn.q_proj"), _query_factor(46))},
)


def _embeds(config: Config) -> bool:
    classes = str(config.values.get("architectures"))
    return config.values.get("use_bidirectional_attention") is True and "Gemma3For" not in classes


GEMMA3 = GEMMA2.variant(
    "gemma3",
    "gemma3_text",
    "Gemma3ForCausalLM",
    # Multimodal checkpoints leave out every setting that has its default.
    defaults={
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "final_logit_softcapping": None,
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
    },
    derive=PLAIN.derive,
    suits=lambda config: not _embeds(config),
    spare_tokens=("<image_soft_token>",),
    stream=Stream(root_scaled=True, softcap=0.0),
    mixer=Attention(
        any_head_dim=True,
        qk_norm=True,
        window=Window(6, rope="none", optional=True),
        widely_scaled_at=62,
        whole_images=True,
    ),
    tensors={
        Role.ATTN_Q: Source("self_attn.q_proj"),
        Role.ATTN_Q_NORM: Scaled(plus_one("self_attn.q_norm"), _query_factor(62)),
    },
)


EMBEDDING_GEMMA = GEMMA3.variant(
    "gemma-embedding",
    "gemma3_text",
    "Gemma3TextModel",
    fixed={"use_bidirectional_attention": True},
    suits=_embeds,
    stream=Stream(root_scaled=True, head="none", dense_modules=DenseModules()),
    mixer=Attention(any_head_dim=True, qk_norm=True, causal=False, window=SymmetricWindow(6, rope="none")),
    tensors={
        Role.ATTN_Q_NORM: Scaled(plus_one("self_attn.q_norm"), _query_factor(0)),
        **sources(POOLED_UP="dense.0", POOLED_DOWN="dense.1"),
    },
)


def _global_sizes(config: Config, full: list[int]) -> tuple[int, int]:
    """The head size and KV heads of full attention. transformers reads two keys, and saves a table."""
    if "per_layer_config" not in config.values:
        key = "num_global_key_value_heads" if config.flag("attention_k_eq_v") else "num_key_value_heads"
        return config.count("global_head_dim", 512), config.count(key, config.kv_heads)
    table = Config(config.label, config.section("per_layer_config"))
    layers = {key.lstrip("0") or "0": config.plus(table.section(key)) for key in table.values}
    sizes = {(c.head_dim, c.kv_heads) for c in (layers.pop(str(layer), config) for layer in full)}
    if layers or len(sizes) > 1:
        raise config.unsupported(
            "per_layer_config", "Only full attention may differ, and in all layers alike."
        )
    return sizes.pop()


def _fourth(config: Config) -> dict[str, Any]:
    layers = range(config.layers)
    kinds = ("sliding_attention", "full_attention")
    types = config.layer_types(*kinds) if config.has("layer_types") else [kinds[i % 6 == 5] for i in layers]
    full = [layer for layer in layers if types[layer] == kinds[1] or layer == layers[-1]]
    size, kv_heads = _global_sizes(config, full)
    if config.count_or_zero("hidden_size_per_layer_input"):
        config.one_of("vocab_size_per_layer_input", config.count("vocab_size"))
    doubled = config.count_or_zero("num_kv_shared_layers") * config.flag("use_double_wide_mlp")
    return {
        "layer_types": [kinds[layer in full] for layer in layers],
        "head_dim": size,
        "local_head_dim": config.head_dim,
        "num_key_value_heads": tuple(kv_heads if layer in full else config.kv_heads for layer in layers),
        "intermediate_size": tuple(
            config.count("intermediate_size") * (2 if layer >= len(layers) - doubled else 1)
            for layer in layers
        ),
        "has_global_values": not config.flag("attention_k_eq_v"),
    }


def _fourth_wiring(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
    dense = Normed((ffn,), Role.FFN_NORM)
    routed = Normed((Experts("gelu", learned_scales=True),), after=Role.EXPERT_POST_NORM)
    both = Sum((replace(dense, after=Role.DENSE_POST_NORM), routed))
    return (
        Sublayer((Normed((mixer,), Role.ATTN_NORM, Role.ATTN_POST_NORM),)),
        Sublayer(
            (
                Normed(
                    (Either(having(Role.ROUTER, "enable_moe_block"), both, dense),), after=Role.FFN_POST_NORM
                ),
            )
        ),
        Sublayer((LayerInput(),), scale=Role.LAYER_SCALE),
    )


_PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}

GEMMA4 = PLAIN.variant(
    "gemma4",
    "gemma4_text",
    "Gemma4ForCausalLM",
    defaults={
        **_DEFAULTS,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 4,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {"full_attention": _PROPORTIONAL},
    },
    spellings={
        "hidden_act": "hidden_activation",
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "top_k_experts",
    },
    fixed={"attention_bias": False, "use_bidirectional_attention": "vision"},
    derive=_fourth,
    stream=Stream(root_scaled=True, softcap=30.0),
    wiring=_fourth_wiring,
    mixer=SharingAttention(Rope(scalings=("proportional",)), any_head_dim=True, qk_norm=True),
    ffn=GEMMA.ffn,
    tensors={
        **{role: Source(module) for role, module in _NORMS.items()},
        **sources(ROUTER="router.proj", EXPERT_NORM="pre_feedforward_layernorm_2"),
        **sources("post_feedforward_layernorm_", DENSE_POST_NORM="1", EXPERT_POST_NORM="2"),
        **sources(LAYER_EMBEDDING="embed_tokens_per_layer", LAYER_INPUT_NORM="post_per_layer_input_norm"),
        **sources("per_layer_", LAYER_PROJECTION="model_projection", LAYER_PROJECTION_NORM="projection_norm"),
        **sources("per_layer_", LAYER_INPUT_GATE="input_gate", LAYER_INPUT_OUT="projection"),
        **experts("experts"),
        Role.ROUTER_SCALE: Source("router.scale", bare=True),
        Role.EXPERT_SCALE: Source("router.per_expert_scale", bare=True),
        Role.LAYER_SCALE: Source("layer_scalar", bare=True),
    },
)

GEMMA4_UNIFIED = GEMMA4.variant(
    "gemma4", "gemma4_unified_text", "Gemma4UnifiedForCausalLM", defaults={"hidden_size_per_layer_input": 0}
)

FAMILIES = GEMMA, GEMMA2, GEMMA3, EMBEDDING_GEMMA, GEMMA4, GEMMA4_UNIFIED
