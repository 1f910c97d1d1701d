"""Models that embed or score a text, and predict no token."""

from dataclasses import replace
from typing import Any

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.gemma import GEMMA4
from ggufsmith.arch.families.gpt import GPT_SPELLINGS
from ggufsmith.arch.family import NOVEMBER_2026, Family
from ggufsmith.arch.layouts import sources
from ggufsmith.arch.parts.attention import Attention
from ggufsmith.arch.parts.base import Part
from ggufsmith.arch.parts.encoder_attention import GemmaEncoderAttention
from ggufsmith.arch.parts.feed_forward import GELU_MLP, FeedForward, LayerInput
from ggufsmith.arch.parts.pooling import OutputProjection, Ranker
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import LAYER_NORMED, Stream
from ggufsmith.arch.parts.window import SymmetricWindow
from ggufsmith.arch.parts.wiring import Either, Normed, Sublayer, Test, norming_the_stream
from ggufsmith.arch.transforms import SelectRows, Source
from ggufsmith.arch.views import Order
from ggufsmith.formats.roles import Role

_STREAM = replace(
    LAYER_NORMED, token_types=True, embedding_norm=Role.EMBEDDING_NORM, final_norm=None, head="none"
)

BERT = Family(
    "bert",
    "bert",
    "BertModel",
    defaults={"max_position_embeddings": 512, "rms_norm_eps": 1e-12, "hidden_act": "gelu"},
    spellings={"rms_norm_eps": "layer_norm_eps"},
    fixed={"is_decoder": False, "add_cross_attention": False, "position_embedding_type": "absolute"},
    stream=replace(_STREAM, positions=True, ranker=Ranker(typed=True)),
    wiring=norming_the_stream,
    mixer=Attention(None, bias=True, output_bias=True, causal=False),
    ffn=GELU_MLP,
    layer="encoder.layer.{layer}.",
    tensors={
        **sources("embeddings.", EMBEDDING="word_embeddings", TOKEN_TYPES="token_type_embeddings"),
        **sources("embeddings.", POSITIONS="position_embeddings", EMBEDDING_NORM="LayerNorm"),
        **sources("attention.self.", ATTN_Q="query", ATTN_K="key", ATTN_V="value"),
        **sources("attention.output.", ATTN_OUTPUT="dense", ATTN_OUTPUT_NORM="LayerNorm"),
        **sources(FFN_UP="intermediate.dense", FFN_DOWN="output.dense", LAYER_NORM="output.LayerNorm"),
        **sources(RANK_DENSE="pooler.dense", RANK_OUTPUT="classifier"),
    },
    dropped=r"pooler\.|cls\.|embeddings\.position_ids",
)

NOMIC_BERT = BERT.variant(
    "nomic-bert",
    "nomic_bert",
    "NomicBertModel",
    defaults={"max_position_embeddings": 2048, "rope_theta": 1000.0, "hidden_act": "silu"},
    spellings=GPT_SPELLINGS | {"rms_norm_eps": "layer_norm_eps", "rope_theta": "rotary_emb_base"},
    fixed={"prenorm": False, "causal": False, "rotary_emb_interleaved": False, "rotary_emb_fraction": 1},
    stream=_STREAM,
    mixer=Attention(fused=True, causal=False),
    ffn=FeedForward(),
    layer="encoder.layers.{layer}.",
    tensors=sources(EMBEDDING_NORM="emb_ln", ATTN_OUTPUT_NORM="norm1", LAYER_NORM="norm2")
    | sources("attn.", ATTN_QKV="Wqkv", ATTN_OUTPUT="out_proj")
    | sources("mlp.", FFN_UP="fc11", FFN_GATE="fc12", FFN_DOWN="fc2"),
)


def _unused_positions(config: Config) -> int:
    """RoBERTa counts them from after its padding token's id."""
    return config.count_or_zero("pad_token_id") + 1


def _used_positions(config: Config, rows: int) -> tuple[int, Order]:
    unused = _unused_positions(config)
    return rows + unused, unused + np.arange(rows)


def _shortened(config: Config) -> dict[str, Any]:
    return {"max_position_embeddings": config.count("max_position_embeddings") - _unused_positions(config)}


ROBERTA = BERT.variant(
    "bert",
    "roberta",
    "RobertaModel",
    defaults={"pad_token_id": 1, "type_vocab_size": 2},
    derive=_shortened,
    stream=replace(BERT.stream, ranker=Ranker(separated=True)),
    tensors={
        Role.POSITIONS: SelectRows(Source("embeddings.position_embeddings"), _used_positions),
        **sources("classifier.", RANK_DENSE="dense", RANK_OUTPUT="out_proj"),
    },
    dropped=r"pooler\.|lm_head\.|embeddings\.position_ids",
)

XLM_ROBERTA = ROBERTA.variant("bert", "xlm-roberta", "XLMRobertaModel")


def _unnormed_at_first(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
    """The first layer's attention reads the embeddings, which have a norm of their own."""
    attention = Either(Test(lambda s: s.layer == 0), mixer, Normed((mixer,), Role.ATTN_NORM))
    return Sublayer((attention,)), Sublayer((Normed((ffn,), Role.FFN_NORM),))


MODERN_BERT = Family(
    "modern-bert",
    "modernbert",
    "ModernBertModel",
    defaults={
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "hidden_act": "gelu",
        "sliding_window": 128,
        "rope_theta": 160000.0,
    },
    spellings={
        "rms_norm_eps": "norm_eps",
        "hidden_act": "hidden_activation",
        "sliding_window": "local_attention",
        "sliding_window_pattern": "global_attn_every_n_layers",
        "rope_theta": "global_rope_theta",
        "rope_local_base_freq": "local_rope_theta",
    },
    fixed=dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias"), False),
    stream=Stream(
        centered=True,
        embedding_norm=Role.EMBEDDING_NORM,
        head="none",
        ranker=Ranker("mean", dense_bias=False, activation="gelu", norm="ranks", stated=True),
    ),
    wiring=_unnormed_at_first,
    mixer=Attention(
        Rope(scalings=()), fused=True, causal=False, window=SymmetricWindow(3, "none", full_first=True)
    ),
    ffn=FeedForward("gelu", fused=True, stated_activation=True),
    tensors=sources("embeddings.", EMBEDDING="tok_embeddings", EMBEDDING_NORM="norm")
    | sources(ATTN_NORM="attn_norm", FFN_NORM="mlp_norm", OUTPUT_NORM="final_norm")
    | sources(ATTN_QKV="attn.Wqkv", ATTN_OUTPUT="attn.Wo", FFN_UP="mlp.Wi", FFN_DOWN="mlp.Wo")
    | sources(RANK_DENSE="head.dense", RANK_NORM="head.norm", RANK_OUTPUT="classifier"),
    dropped=r"head\.|decoder\.",
)


def _as_gemma4(config: Config) -> dict[str, Any]:
    """Gemma 4's layer types and head sizes. None of its other options is read."""
    period = config.count("sliding_window_pattern", 6)
    types = [
        "sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(config.layers)
    ]
    settings = {
        "layer_types": config.values.get("layer_types") or types,
        "attention_k_eq_v": True,  # with which Gemma 4 reads num_global_key_value_heads
        "vocab_size_per_layer_input": None,
    }
    return {
        **GEMMA4.derive(config.plus(settings)),
        "intermediate_size": config.count("intermediate_size"),
        "hidden_size_per_layer_input": config.count("hidden_size_per_layer_input"),
        "tie_word_embeddings": False,
    }


def _with_projected_inputs(mixer: Part, ffn: Part) -> tuple[Sublayer, ...]:
    return (
        Sublayer((Normed((mixer,), Role.ATTN_NORM, Role.ATTN_POST_NORM),)),
        Sublayer((Normed((ffn,), Role.FFN_NORM, Role.FFN_POST_NORM),)),
        Sublayer((LayerInput(table=False),), scale=Role.LAYER_SCALE),
    )


EMBEDDING_GEMMA2 = GEMMA4.variant(
    "gemma-embedding2",
    "embedding_gemma2_text",
    "EmbeddingGemma2Model",
    defaults={
        "max_position_embeddings": 262144,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 512,
        "embedding_dim": 768,
        "rope_parameters": {"full_attention": {"rope_theta": 1e6}},
    },
    fixed={"use_bidirectional_attention": True, "is_causal": False},
    derive=_as_gemma4,
    stream=Stream(root_scaled=True, head="none", projection=OutputProjection()),
    wiring=_with_projected_inputs,
    mixer=GemmaEncoderAttention(any_head_dim=True, qk_norm=True, causal=False),
    tensors=sources(OUTPUT="embedding_projection", LAYER_INPUT_NORM="ple_block.post_per_layer_input_norm")
    | sources("ple.per_layer_", LAYER_PROJECTION="model_projection", LAYER_PROJECTION_NORM="projection_norm")
    | sources("ple_block.per_layer_", LAYER_INPUT_GATE="input_gate", LAYER_INPUT_OUT="projection"),
    fixed_vocabulary=True,
    since=NOVEMBER_2026,
)

FAMILIES = BERT, ROBERTA, XLM_ROBERTA, NOMIC_BERT, MODERN_BERT, EMBEDDING_GEMMA2
