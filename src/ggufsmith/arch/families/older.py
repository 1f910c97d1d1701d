"""Families that ship their own modelling code, and have no class in transformers."""

from dataclasses import replace
from typing import Any

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.gpt import GPT_SPELLINGS, STARCODER, four_times
from ggufsmith.arch.families.llama import GRANITE, INTERLEAVED, LLAMA, PLAIN
from ggufsmith.arch.layouts import by_group, paired, piece, sources
from ggufsmith.arch.parts.attention import Attention
from ggufsmith.arch.parts.feed_forward import FeedForward
from ggufsmith.arch.parts.stream import LAYER_NORMED, Stream
from ggufsmith.arch.parts.wiring import Either, Test, side_by_side
from ggufsmith.arch.transforms import FirstOf, Mapped, Rule, SelectColumns, SelectRows, Source, Where
from ggufsmith.arch.views import Order
from ggufsmith.base.arrays import Floats
from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.roles import Role

_OLDER = replace(PLAIN, stream=Stream(head="own"), in_transformers=False)
_GPT_NAMES = sources(EMBEDDING="wte", OUTPUT_NORM="ln_f", ATTN_NORM="ln_1", FFN_NORM="ln_2") | sources(
    ATTN_QKV="attn.c_attn", ATTN_OUTPUT="attn.c_proj", FFN_DOWN="mlp.c_proj"
)

QWEN = _OLDER.variant(
    "qwen",
    "qwen",
    "QWenLMHeadModel",
    # Past seq_length the original rescales RoPE and queries, which llama.cpp does not.
    spellings={
        "max_position_embeddings": "seq_length",
        "rms_norm_eps": "layer_norm_epsilon",
        "head_dim": "kv_channels",
        "rope_theta": "rotary_emb_base",
        "partial_rotary_factor": "rotary_pct",
    },
    fixed={"no_bias": True, "scale_attn_weights": True},
    mixer=Attention(bias=True, fused=True),
    ffn=FeedForward(stated_times=2),
    layer="h.{layer}.",
    tensors=_GPT_NAMES | sources("mlp.", FFN_GATE="w2", FFN_UP="w1"),
)


def _unit_rows(x: Floats) -> Floats:
    lengths = np.sqrt(np.square(x, dtype=np.float64).sum(1, keepdims=True))
    return np.asarray(x / np.maximum(lengths, 1e-12), np.float32)


def _baichuan_settings(config: Config) -> dict[str, Any]:
    """The settings that follow from Baichuan's size and version.

    llama.cpp tells the two sizes by their layers. Baichuan 2 is told by its vocabulary.
    """
    config.one_of("num_hidden_layers", 32, 40)
    return {"normed_head": config.count("vocab_size") == 125696}


_PACKED = [SelectRows(Source("self_attn.W_pack"), piece(index, 3)) for index in range(3)]

BAICHUAN = _OLDER.variant(
    "baichuan",
    "baichuan",
    "BaichuanForCausalLM",
    spellings={"max_position_embeddings": "model_max_length"},
    derive=_baichuan_settings,
    mixer=Either(
        Test(lambda s: s.layers == 32),
        Attention(INTERLEAVED),
        Either(Test(lambda s: s.layers == 40), Attention(None, alibi=8), Attention(None)),
    ),
    tensors={
        Role.ATTN_Q: paired(_PACKED[0]),
        Role.ATTN_K: paired(_PACKED[1]),
        Role.ATTN_V: _PACKED[2],
        Role.OUTPUT: Where(Source("lm_head"), "normed_head", lambda rule: Mapped(rule, _unit_rows)),
    },
)


def _from_groups(index: int) -> Rule:
    return SelectRows(
        Source("attention.wqkv"), lambda c, rows: (sum(map(len, by_group(c))), by_group(c)[index])
    )


INTERNLM2 = _OLDER.variant(
    "internlm2",
    "internlm2",
    "InternLM2ForCausalLM",
    fixed={"bias": False},
    mixer=Attention(replace(INTERLEAVED, scalings=("linear",))),
    tensors={
        **sources(EMBEDDING="tok_embeddings", OUTPUT="output", ATTN_OUTPUT="attention.wo"),
        **sources(ATTN_NORM="attention_norm", FFN_NORM="ffn_norm"),
        **sources("feed_forward.", FFN_GATE="w1", FFN_UP="w3", FFN_DOWN="w2"),
        Role.ATTN_Q: paired(_from_groups(0)),
        Role.ATTN_K: paired(_from_groups(1)),
        Role.ATTN_V: _from_groups(2),
    },
)

MINICPM = GRANITE.variant(
    "minicpm",
    "minicpm",
    "MiniCPMForCausalLM",
    defaults={"tie_word_embeddings": True},
    stream=replace(GRANITE.stream, required_multipliers=("logit_scale", "embedding_scale", "residual_scale")),
    mixer=LLAMA.mixer,
    derive=lambda config: {
        "embedding_multiplier": config.real("scale_emb", 1.0),
        "attention_multiplier": None,
        "residual_multiplier": config.real("scale_depth", 1.0) / config.layers**0.5,
        "logits_scaling": config.count("hidden_size") / config.real("dim_model_base", 1.0),
    },
    in_transformers=False,
)

ORION = _OLDER.variant(
    "orion",
    "orion",
    "OrionForCausalLM",
    spellings={"max_position_embeddings": "max_sequence_length"},
    fixed={"attention_bias": False},
    stream=replace(LAYER_NORMED, head="own"),
)


def _gathered(config: Config, rows: int) -> tuple[int, Order]:
    """Query head h reads KV head h mod kv_heads. llama.cpp wants a KV head's queries side by side."""
    return rows, np.arange(rows).reshape(-1, config.kv_heads, config.head_dim).swapaxes(0, 1).ravel()


PLAMO = _OLDER.variant(
    "plamo",
    "plamo",
    "PlamoForCausalLM",
    derive=lambda config: {"num_key_value_heads": max(1, config.heads // config.count("n_shared_head", 8))},
    wiring=side_by_side,
    layer="layers.layers.{layer}.",
    tensors={
        Role.ATTN_NORM: Source("norm"),
        Role.ATTN_Q: SelectRows(Source("self_attn.q_proj"), _gathered),
        Role.ATTN_OUTPUT: SelectColumns(Source("self_attn.o_proj"), _gathered),
    },
)

CODESHELL = STARCODER.variant(
    "codeshell",
    "codeshell",
    "CodeShellForCausalLM",
    fixed={"position_embedding_type": "rope"},
    derive=lambda c: (
        {
            **four_times(c),
            "num_key_value_heads": c.count("num_query_groups")
            if c.flag("group_query_attention")
            else c.heads,
        }
    ),
    stream=replace(LAYER_NORMED, head="own"),
    mixer=Attention(bias=True, output_bias=True, fused=True),
    tensors={Role.EMBEDDING: FirstOf(Source("wte"), Source("lm_head")), Role.ATTN_QKV: Source("attn.c_attn")},
    in_transformers=False,
)

REFACT = _OLDER.variant(
    "refact",
    "gpt_refact",
    "GPTRefactForCausalLM",
    defaults={"rms_norm_eps": 1e-5},
    spellings={key: own for key, own in GPT_SPELLINGS.items() if key != "hidden_act"},
    derive=lambda c: {
        "num_key_value_heads": 1,
        "intermediate_size": cdiv(8 * c.count("hidden_size") // 3, 256) * 256,
    },
    stream=Stream(),
    mixer=Attention(None, alibi=8),
    layer="h.{layer}.",
    tensors={
        **_GPT_NAMES,
        Role.ATTN_Q: Source("attn.q"),
        Role.ATTN_K: SelectRows(Source("attn.kv"), piece(0, 2)),
        Role.ATTN_V: SelectRows(Source("attn.kv"), piece(1, 2)),
        Role.FFN_GATE: SelectRows(Source("mlp.gate_up_proj"), piece(0, 2)),
        Role.FFN_UP: SelectRows(Source("mlp.gate_up_proj"), piece(1, 2)),
    },
)

FAMILIES = QWEN, BAICHUAN, INTERNLM2, MINICPM, ORION, PLAMO, CODESHELL, REFACT
