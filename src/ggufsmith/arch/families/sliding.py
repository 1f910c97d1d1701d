"""EXAONE 4 and MiMo-V2, in which sliding layers differ from the full ones in more than their window."""

from dataclasses import replace
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.llama import OLMO2, PLAIN
from ggufsmith.arch.families.routed import dense_layers
from ggufsmith.arch.parts.attention import Attention, ScaledValueAttention
from ggufsmith.arch.parts.feed_forward import Experts, FeedForward
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.window import Window
from ggufsmith.arch.parts.wiring import Either, Test
from ggufsmith.arch.settings import Settings
from ggufsmith.arch.transforms import FirstOf, Source
from ggufsmith.formats.roles import Role

_SLIDING_AT = 64  # layers. llama.cpp tells the EXAONE 4 that has a window by its size.


def _exaone(config: Config) -> dict[str, Any]:
    slides = config.has("sliding_window")
    if slides != (config.layers == _SLIDING_AT):
        hint = f"llama.cpp has a window in a model of {_SLIDING_AT} layers, and in no other."
        raise config.unsupported("sliding_window", hint)
    if config.has("layer_types") and not slides:
        config.layer_types("full_attention")
    pattern = config.values.get("sliding_window_pattern")  # such as "LLLG"
    return {"slides": slides, "sliding_window_pattern": len(pattern) if isinstance(pattern, str) else pattern}


_EXAONE = Attention(Rope(scalings=("linear", "yarn", "llama3")), qk_norm=True)

EXAONE4 = OLMO2.variant(
    "exaone4",
    "exaone4",
    "Exaone4ForCausalLM",
    defaults={"num_key_value_heads": 32, "sliding_window": 4096},
    derive=_exaone,
    stream=Stream(),
    mixer=Either(
        Test(lambda s: s.layers == _SLIDING_AT, flag="slides"),
        replace(_EXAONE, window=Window(4, "alone", size=4096)),
        _EXAONE,
    ),
)


def _mimo_ropes(config: Config) -> dict[str, Any]:
    """transformers has a table of RoPE's parameters. The published config has keys of its own."""
    given = Config(config.label, config.section("rope_parameters"))
    fraction = config.real("partial_rotary_factor", 0.334)
    ropes = {
        kind: {"rope_theta": config.real(key, base), "partial_rotary_factor": fraction, **given.section(kind)}
        for kind, key, base in (
            ("full_attention", "rope_theta", 5e6),
            ("sliding_attention", "swa_rope_theta", 1e4),
        )
    }
    if len({rope["partial_rotary_factor"] for rope in ropes.values()}) > 1:
        raise config.unsupported("rope_parameters", "llama.cpp rotates the same fraction in all layers.")
    return ropes


def _mimo(config: Config) -> dict[str, Any]:
    kinds = "full_attention", "sliding_attention"
    slides = config.numbers(
        "hybrid_layer_pattern", [int(i > 0 and (i + 1) % 6 > 0) for i in range(config.layers)]
    )
    config = config.plus({"layer_types": config.values.get("layer_types") or [kinds[x > 0] for x in slides]})
    if config.has("moe_layer_freq") and not config.has("mlp_layer_types"):
        config = config.plus(
            {"mlp_layer_types": ["sparse" if x else "dense" for x in config.numbers("moe_layer_freq")]}
        )
    types = config.layer_types(*kinds)
    earlier = config.count_or_zero("sliding_window_size")  # counts the tokens before the query
    return {
        **dense_layers(config),
        "layer_types": types,
        "rope_parameters": _mimo_ropes(config),
        "sliding_window": earlier + 1 if earlier else config.count("sliding_window"),
        "num_key_value_heads": tuple(config.kv_heads * (1 + kinds.index(type)) for type in types),
        "sliding_sinks": True,
    }


def _is_dense(s: Settings) -> bool:
    """llama.cpp goes by the tensors, so others' files lack the key."""
    key = "leading_dense_block_count"
    return s.layer < s.count_or_zero(key) if s.states(key) else not s.has(Role.ROUTER)


MIMO2 = PLAIN.variant(
    "mimo2",
    "mimo_v2_flash",
    "MiMoV2FlashForCausalLM",
    defaults={
        **{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "sliding_window": 129},
        **{"num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "attention_value_scale": 0.707},
        **{"num_experts_per_tok": 8, "norm_topk_prob": True},
    },
    spellings={"num_local_experts": "n_routed_experts", "rms_norm_eps": "layernorm_epsilon"},
    fixed={"attention_bias": False, "routed_scaling_factor": 1, "n_group": 1},
    derive=_mimo,
    stream=Stream(head="own"),
    mixer=ScaledValueAttention(
        Rope(partial=True, scalings=()), any_head_dim=True, window=Window(6, "none", listed=True)
    ),
    ffn=Either(
        Test(
            _is_dense,
            lambda config: {"leading_dense_block_count": config.count_or_zero("first_k_dense_replace")},
        ),
        FeedForward(),
        Experts(sigmoid=True, correction=True, fixed_norm=True, fixed_scoring=True),
    ),
    tensors={
        Role.ATTN_SINKS: FirstOf(
            *(Source(f"self_attn.{x}", bare=True) for x in ("attention_sink_bias", "sinks"))
        ),
        Role.ROUTER_CORRECTION: Source("mlp.gate.e_score_correction_bias", bare=True),
    },
)

FAMILIES = EXAONE4, MIMO2
