"""GPT-2, and the families that kept its layer norms and its ungated block."""

from dataclasses import replace
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.llama import PLAIN
from ggufsmith.arch.family import Family
from ggufsmith.arch.layouts import regrouped, sources
from ggufsmith.arch.parts.attention import AlibiAttention, Attention
from ggufsmith.arch.parts.feed_forward import GELU_MLP
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import LAYER_NORMED, Stream
from ggufsmith.arch.parts.window import all_slide
from ggufsmith.arch.parts.wiring import Test, depending, having, normed_apart, sequential, side_by_side
from ggufsmith.arch.transforms import FirstOf, Source, Transposed
from ggufsmith.formats.roles import Role

GPT_SPELLINGS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "intermediate_size": "n_inner",
    "rms_norm_eps": "layer_norm_epsilon",
    "hidden_act": "activation_function",
}
_FUSED = Attention(None, bias=True, output_bias=True, fused=True)
_MASKS = r"[\w.]+\.(attn|attention)\.(bias|masked_bias)$"
_PARTIAL = Rope(partial=True)
_OWN_HEAD = replace(LAYER_NORMED, head="own")


def four_times(config: Config) -> dict[str, Any]:
    return {"intermediate_size": config.count("intermediate_size", 4 * config.count("hidden_size"))}


def _with_kv_heads(config: Config, kv_heads: int) -> dict[str, Any]:
    return {**four_times(config), "num_key_value_heads": kv_heads}


_MATRICES = sources(
    ATTN_QKV="attn.c_attn", ATTN_OUTPUT="attn.c_proj", FFN_UP="mlp.c_fc", FFN_DOWN="mlp.c_proj"
)

STARCODER = Family(
    "starcoder",
    "gpt_bigcode",
    "GPTBigCodeForCausalLM",
    defaults={
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "multi_query": True,
    },
    spellings=GPT_SPELLINGS,
    fixed={"scale_attn_weights": True, "add_cross_attention": False},
    derive=lambda config: _with_kv_heads(config, 1 if config.flag("multi_query") else config.heads),
    stream=replace(LAYER_NORMED, positions=True),
    mixer=_FUSED,
    ffn=GELU_MLP,
    layer="h.{layer}.",
    tensors={
        **sources(EMBEDDING="wte", POSITIONS="wpe", OUTPUT_NORM="ln_f", OUTPUT="lm_head"),
        **sources(ATTN_NORM="ln_1", FFN_NORM="ln_2"),
        **_MATRICES,
        Role.ATTN_QKV: regrouped("attn.c_attn"),
    },
    dropped=_MASKS,
)

GPT2 = STARCODER.variant(
    "gpt2",
    "gpt2",
    "GPT2LMHeadModel",
    fixed={"scale_attn_by_inverse_layer_idx": False},
    derive=four_times,
    tensors={role: Transposed(rule) for role, rule in _MATRICES.items()},
)

GPTJ = STARCODER.variant(
    "gptj",
    "gptj",
    "GPTJForCausalLM",
    defaults={"max_position_embeddings": 2048, "tie_word_embeddings": False, "rotary_dim": 64},
    derive=lambda c: (
        four_times(c) | {"partial_rotary_factor": c.count("rotary_dim", c.head_dim) / c.head_dim}
    ),
    stream=replace(_OWN_HEAD, head_bias=True),
    wiring=side_by_side,
    mixer=Attention(Rope(neox=False, partial=True, scalings=())),
    tensors=sources("attn.", ATTN_Q="q_proj", ATTN_K="k_proj", ATTN_V="v_proj", ATTN_OUTPUT="out_proj")
    | sources("mlp.", FFN_UP="fc_in", FFN_DOWN="fc_out"),
    in_llama_cpp=False,
)

STARCODER2 = PLAIN.variant(
    "starcoder2",
    "starcoder2",
    "Starcoder2ForCausalLM",
    defaults={
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "num_key_value_heads": 2,
    },
    spellings={"rms_norm_eps": "norm_epsilon"},
    fixed={"use_bias": True},
    stream=LAYER_NORMED,
    mixer=Attention(bias=True, output_bias=True, ignored_window=all_slide),
    ffn=GELU_MLP,
    tensors=sources("mlp.", FFN_UP="c_fc", FFN_DOWN="c_proj"),
)

PHI2 = PLAIN.variant(
    "phi2",
    "phi",
    "PhiForCausalLM",
    defaults={"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
    spellings={"rms_norm_eps": "layer_norm_eps"},
    fixed={"qk_layernorm": False},
    stream=replace(_OWN_HEAD, head_bias=True),
    wiring=side_by_side,
    mixer=Attention(_PARTIAL, bias=True, output_bias=True),
    ffn=GELU_MLP,
    tensors=sources(
        OUTPUT_NORM="final_layernorm", ATTN_OUTPUT="self_attn.dense", FFN_UP="mlp.fc1", FFN_DOWN="mlp.fc2"
    ),
)

_DENSE_H = sources("mlp.", FFN_UP="dense_h_to_4h", FFN_DOWN="dense_4h_to_h")


def _query_key_value(module: str) -> dict[Role, Any]:
    return {
        Role.ATTN_QKV: regrouped(f"{module}.query_key_value"),
        Role.ATTN_OUTPUT: Source(f"{module}.dense"),
        **_DENSE_H,
    }


_PARALLEL = Test(
    lambda s: s.flag("use_parallel_residual"),
    lambda c: {"use_parallel_residual": c.flag("use_parallel_residual")},
)

GPTNEOX = PLAIN.variant(
    "gptneox",
    "gpt_neox",
    "GPTNeoXForCausalLM",
    defaults={
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.25,
        "use_parallel_residual": True,
        "hidden_act": "gelu",
    },
    spellings={
        "rms_norm_eps": "layer_norm_eps",
        "partial_rotary_factor": "rotary_pct",
        "rope_theta": "rotary_emb_base",
    },
    fixed={"attention_bias": True},
    derive=lambda config: {"num_key_value_heads": config.heads},
    stream=_OWN_HEAD,
    wiring=depending(_PARALLEL, normed_apart(Role.ATTN_NORM, Role.FFN_NORM), sequential()),
    mixer=replace(_FUSED, rope=_PARTIAL),
    ffn=GELU_MLP,
    tensors={
        **sources(EMBEDDING="embed_in", OUTPUT_NORM="final_layer_norm"),
        Role.OUTPUT: FirstOf(Source("embed_out"), Source("lm_head")),
        **_query_key_value("attention"),
    },
    dropped=_MASKS,
)

PERSIMMON = GPTNEOX.variant(
    "persimmon",
    "persimmon",
    "PersimmonForCausalLM",
    defaults={
        "max_position_embeddings": 16384,
        "partial_rotary_factor": 0.5,
        "qk_layernorm": True,
        "hidden_act": "relu2",
    },
    wiring=sequential(),
    mixer=replace(_FUSED, rope=_PARTIAL, qk_norm="qk_layernorm"),
    ffn=replace(GELU_MLP, activation="relu2"),
    tensors=sources(EMBEDDING="embed_tokens", OUTPUT_NORM="final_layernorm", OUTPUT="lm_head")
    | sources("self_attn.", ATTN_Q_NORM="q_layernorm", ATTN_K_NORM="k_layernorm")
    | _query_key_value("self_attn"),
    in_llama_cpp=False,
)

BLOOM = STARCODER.variant(
    "bloom",
    "bloom",
    "BloomForCausalLM",
    defaults={"max_position_embeddings": 2048, "multi_query": False},
    spellings={"hidden_size": "n_embed", "max_position_embeddings": "seq_length"},
    fixed={"apply_residual_connection_post_layernorm": False},
    stream=replace(LAYER_NORMED, embedding_norm=Role.EMBEDDING_NORM),
    mixer=replace(_FUSED, alibi=8),
    tensors=sources(EMBEDDING="word_embeddings", EMBEDDING_NORM="word_embeddings_layernorm")
    | sources(ATTN_NORM="input_layernorm", FFN_NORM="post_attention_layernorm")
    | _query_key_value("self_attention"),
)


def _falcon_sizes(config: Config) -> dict[str, Any]:
    new = config.flag("new_decoder_architecture")
    if new:
        kv_heads = config.count("num_kv_heads", config.heads)
    else:
        kv_heads = 1 if config.flag("multi_query") else config.heads
    return {
        **_with_kv_heads(config, kv_heads),
        "two_norms": config.count("num_ln_in_parallel_attn", 1 + new) == 2,
    }


FALCON = BLOOM.variant(
    "falcon",
    "falcon",
    "FalconForCausalLM",
    defaults={"multi_query": True, "hidden_act": "gelu"},
    spellings={"intermediate_size": "ffn_hidden_size", "hidden_act": "activation"},
    fixed={"alibi": False, "parallel_attn": True, "bias": False},
    derive=_falcon_sizes,
    stream=LAYER_NORMED,
    wiring=depending(
        having(Role.ATTN_NORM_2, "two_norms"), normed_apart(Role.ATTN_NORM_2, Role.ATTN_NORM), side_by_side
    ),
    mixer=Attention(fused=True),
    ffn=replace(GELU_MLP, bias=False),
    tensors={
        Role.ATTN_NORM: FirstOf(Source("input_layernorm"), Source("ln_mlp")),
        **sources(ATTN_NORM_2="ln_attn"),
    },
)


def _mpt_settings(config: Config) -> dict[str, Any]:
    attention = Config(config.label, config.section("attn_config"))
    fixed = {"alibi": True, "attn_type": "multihead_attention", "qk_ln": False, "prefix_lm": False}
    for key, value in {**fixed, "softmax_scale": None}.items():
        attention.one_of(key, value)
    return {
        "intermediate_size": int(config.real("expansion_ratio", 4.0) * config.count("hidden_size")),
        "alibi_bias_max": attention.real("alibi_bias_max", 8.0),
        "hidden_act": "gelu",
        "clip_qkv": attention.real_or_zero("clip_qkv"),
    }


MPT = STARCODER.variant(
    "mpt",
    "mpt",
    "MptForCausalLM",
    defaults={"max_position_embeddings": 2048},
    spellings={
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "max_position_embeddings": "max_seq_len",
    },
    fixed={"no_bias": True},
    derive=_mpt_settings,
    stream=Stream(centered=True),
    mixer=AlibiAttention(None, fused=True),
    ffn=replace(GELU_MLP, bias=False),
    layer="blocks.{layer}.",
    tensors=sources(OUTPUT_NORM="norm_f", ATTN_NORM="norm_1", FFN_NORM="norm_2")
    | sources(
        ATTN_QKV="attn.Wqkv", ATTN_OUTPUT="attn.out_proj", FFN_UP="ffn.up_proj", FFN_DOWN="ffn.down_proj"
    ),
)

FAMILIES = GPT2, STARCODER, STARCODER2, PHI2, GPTNEOX, BLOOM, FALCON, MPT, GPTJ, PERSIMMON
