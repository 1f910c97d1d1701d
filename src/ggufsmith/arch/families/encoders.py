"""Models that embed a text, and predict no token."""

from dataclasses import replace

from ggufsmith.arch.families.gpt import GPT_SPELLINGS
from ggufsmith.arch.family import Family
from ggufsmith.arch.layouts import sources
from ggufsmith.arch.parts.attention import Attention
from ggufsmith.arch.parts.feed_forward import GELU_MLP, FeedForward
from ggufsmith.arch.parts.stream import LAYER_NORMED
from ggufsmith.arch.parts.wiring import norming_the_stream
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
    stream=replace(_STREAM, positions=True),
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

FAMILIES = BERT, NOMIC_BERT
