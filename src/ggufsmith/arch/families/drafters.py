"""Gemma 4's assistant and DFlash. They do not run alone, so the registry of families does not list them."""

from dataclasses import replace
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.gemma import GEMMA4
from ggufsmith.arch.families.llama import PLAIN
from ggufsmith.arch.family import NOVEMBER_2026
from ggufsmith.arch.layouts import sources
from ggufsmith.arch.parts.drafting import (
    LOGIT_FACTORS,
    AssistantStream,
    BlockAttention,
    DFlashStream,
    TargetAttention,
)
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.window import Window, by_layer_types
from ggufsmith.formats.mtp import ASSISTANT, DFLASH

GEMMA4_ASSISTANT = GEMMA4.variant(
    ASSISTANT,
    "gemma4_assistant",
    "Gemma4AssistantForCausalLM",
    defaults={"backbone_hidden_size": 1536, "hidden_size_per_layer_input": 0},
    fixed={"hidden_size_per_layer_input": 0, "enable_moe_block": False, "use_double_wide_mlp": False},
    stream=AssistantStream(head="tied"),
    mixer=TargetAttention(Rope(scalings=("proportional",)), any_head_dim=True, qk_norm=True),
    tensors=sources(DRAFT_INPUT="pre_projection", DRAFT_OUTPUT="post_projection"),
    dropped=r"masked_embedding\.",
    since=NOVEMBER_2026,
)

GEMMA4_UNIFIED_ASSISTANT = GEMMA4_ASSISTANT.variant(
    ASSISTANT, "gemma4_unified_assistant", "Gemma4UnifiedAssistantForCausalLM"
)

_SLIDING = "sliding_attention"
_FULL = "full_attention"
_DFLASH_KEYS = {
    "block_size",
    "mask_token_id",
    "target_layer_ids",
    "num_target_layers",
    "input_embedding_scale",
    *LOGIT_FACTORS,
}


def _dflash(config: Config) -> dict[str, Any]:
    """z-lab's settings. Its sliding layers are causal, unless the config says otherwise."""
    own = config.section("dflash_config")
    if unknown := sorted(own.keys() - _DFLASH_KEYS):
        hint = "Only plain DFlash is converted. llama.cpp's convert_hf_to_gguf.py knows later variants."
        raise replace(config, values=own).unsupported(unknown[0], hint)
    has_window = config.flag("use_sliding_window")
    first_sliding = config.count_or_zero("max_window_layers")
    sliding = by_layer_types(lambda _, layer: has_window and layer >= first_sliding)(config)
    causal = [config.flag("is_causal")] if config.has("is_causal") else sliding
    types = [_SLIDING if slides and has_window else _FULL for slides in sliding]
    return {**own, "layer_types": types, "causal_layers": causal}


QWEN3_DFLASH = PLAIN.variant(
    DFLASH,
    "",  # its configs say qwen3
    "DFlashDraftModel",
    defaults={"max_position_embeddings": 32768, "head_dim": 128, "max_window_layers": 28, "block_size": 16},
    fixed={"attention_bias": False, "rope_is_neox_style": True, "speculators_model_type": None},
    derive=_dflash,
    stream=DFlashStream(),
    mixer=BlockAttention(any_head_dim=True, qk_norm=True, window=Window(1, optional=True, listed=True)),
    tensors=sources(DRAFT_FEATURES="fc", DRAFT_FEATURE_NORM="hidden_norm"),
    since=NOVEMBER_2026,
)


def _glimmer(config: Config) -> dict[str, Any]:
    """transformers' window includes its far end, and llama.cpp's does not."""
    types = [_SLIDING if slides else _FULL for slides in by_layer_types(lambda _, layer: True)(config)]
    window = config.count("sliding_window") + 1
    return {"layer_types": types, "sliding_window": window, "causal_layers": [False]}


GLIMMER_DFLASH = QWEN3_DFLASH.variant(
    DFLASH,
    "muse_glimmer_assistant",
    "MuseGlimmerAssistantModel",
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "sliding_window": 2048,
        "mask_token_id": 201818,
        "target_layer_ids": [1, 13, 25, 37, 49],
    },
    derive=_glimmer,
    tensors=sources("encoder.", DRAFT_FEATURES="fc", DRAFT_FEATURE_NORM="output_norm_enc"),
)

DRAFTERS = GEMMA4_ASSISTANT, GEMMA4_UNIFIED_ASSISTANT, QWEN3_DFLASH, GLIMMER_DFLASH
