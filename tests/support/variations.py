"""A tiny model's settings, with one key changed at a time."""

from unittest import mock

import torch
import transformers

from support.checkpoints import random_model, settings_of
from support.models import LLAMA3_ROPE, MODELS, YARN

# They say how a model is trained, stored or called, and not what it computes.
_INERT = {
    *("model_type", "architectures", "transformers_version", "dtype", "id2label", "label2id", "problem_type"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits", "use_cache"),
    *("initializer_range", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("gradient_checkpointing", "output_cross_attentions", "classifier_dropout", "init_device", "attn_impl"),
    *("time_step_init_scheme", "mamba_ssm_cache_dtype", "summary_activation", "summary_type"),
}
# transformers asks any config for these, to tell what kind it is. Other tests have those kinds.
_INERT |= {"auto_map", "decoder", "generator", "quantization_config", "text_config", "text_encoder"}
_INERT |= {"vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy"}
_INERT |= {"expansion_ratio"}  # MPT saves it and never reads it, so its weights would contradict another
_ACTIVATIONS = "silu", "gelu", "gelu_new", "quick_gelu", "relu", "relu2"
# For keys whose other values do not follow from the one that they have.
_VALUES = {
    **dict.fromkeys(("hidden_act", "hidden_activation", "activation", "activation_function"), _ACTIVATIONS),
    **dict.fromkeys(("mlp_hidden_act", "mamba_hidden_act", "classifier_activation"), _ACTIVATIONS),
    "is_causal": [False],
    "sliding_window": [16, None],
    "max_window_layers": [1],
    "head_dim": [32],
    "vocab_size": [1030],
    "unpadded_vocab_size": [1030],
    "loop_num_passes": [1, 2, 4, 6],
    "use_bidirectional_attention": [True, "all", "vision", None],
    "topk_method": ["group_limited_greedy"],
    "mlp_only_layers": [[0]],
    "position_embedding_type": ["rope", "nope"],
    "attn_type": ["multiquery_attention"],
    "scoring_func": ["sigmoid", "softmax", "sqrtsoftplus"],
    "output_gate_type": ["silu"],
    "classifier_pooling": ["cls", "mean"],
    "mrope_section": [[24, 12, 12]],
    "ple_layer_ids": [[]],
    "activation_sparsity_pattern": [[0.5, 0.5], [0.95, 0.0]],
    "norm_type": ["layernorm", "rmsnorm"],
}
# For keys that are null or absent.
_IN_PLACE_OF_NULL = {
    **{"rope_theta": 500.0, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 48},
    **{"tie_word_embeddings": True, "clip_qkv": 0.5, "num_nextn_predict_layers": 1, "num_mtp_layers": 1},
    **{
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 1.0,
        "logit_scale": 0.5,
        "softmax_scale": 0.3,
    },
    **dict.fromkeys(("moe_intermediate_size", "moe_latent_size", "n_inner", "q_lora_rank"), 64),
    **dict.fromkeys(("num_experts", "num_local_experts"), 6),
    **dict.fromkeys(("top_k_experts", "n_group", "topk_group", "num_ln_in_parallel_attn"), 2),
    **{"full_attn_idxs": [0], "layer_types": ["sliding_attention", "full_attention"]},
}
_ROPES = (
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    YARN,
    LLAMA3_ROPE,
)
_ROPE_VALUES = {
    "partial_rotary_factor": 0.5,
    **{"attention_factor": 1.1, "mscale": 0.5, "mscale_all_dim": 0.5},
    **{"beta_fast": 2.0, "beta_slow": 0.25, "truncate": False},
}


def keys_read(config):
    """The keys that a config has, and those that its model asks it for."""
    asked = set()
    get = type(config).__getattribute__
    with mock.patch.object(type(config), "__getattribute__", lambda c, key: asked.add(key) or get(c, key)):
        random_model(config)(torch.tensor([[1, 2]]), use_cache=False)
    own = {key for key in asked if not hasattr(type(config), key)} | config.to_dict().keys()
    return sorted(key for key in own - _INERT if not key.startswith("_"))


def _other_values(key, value):
    if key in _VALUES:
        return [other for other in _VALUES[key] if other != value]
    match value:
        case None if key in _IN_PLACE_OF_NULL:
            return [_IN_PLACE_OF_NULL[key]]
        case ["full_attention", *others] if set(others) == {"full_attention"}:
            return [["sliding_attention", *others]]
        case [str(only), *others] if set(others) <= {only}:
            return []
        case bool():
            return [not value]
        case int():
            return [value // 2 if value > 4 else value * 2 or 1]
        case float():
            return [0.05 if value < 0.01 else value / 2]
        case [int(only), *others] if key == "intermediate_size" and set(others) == {only}:
            # Gemma 3n's. The narrower it is, the more llama.cpp's deviation of the gates differs.
            return [[only * 2] * len(value), [only * 2, *others]]
        case [*items] if len(set(map(str, items))) > 1:
            return [
                items[::-1],
                *([item] * len(items) for item in dict.fromkeys(items[:8]) if type(item) is str),
            ]
        case {"rope_type": _}:
            return [*_other_ropes(value)]
        case {**members} if members:
            names = sorted(name for name in members.keys() - _INERT if not name.startswith("_"))
            return [members | {name: x} for name in names for x in _other_values(name, members[name])]
    raise LookupError(f"transformers reads {key}, which is {value!r}: list other values for it")


def _other_ropes(rope):
    kept = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    yield from (other | kept for other in _ROPES if other["rope_type"] != rope["rope_type"])
    for key in rope.keys() - {"rope_type", "type"}:
        yield from (rope | {key: other} for other in _other_values(key, rope[key]))
    yield rope | {"partial_rotary_factor": 0.5}
    yarn = rope if rope["rope_type"] == "yarn" else YARN | kept
    yield from (yarn | {key: value} for key, value in _ROPE_VALUES.items())


def variations(name):
    """Each key with another value, and the settings that have it."""
    model_type, _, changes = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **settings_of(changes))
    stated = config.to_dict()
    for key in keys_read(config):
        for value in _other_values(key, stated.get(config.attribute_map.get(key, key))):
            yield key, value, settings_of(changes) | {key: value}
