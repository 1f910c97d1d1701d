"""Gemma 3n."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggufsmith.arch import views
from ggufsmith.arch.config import Config
from ggufsmith.arch.families.gemma import GEMMA4
from ggufsmith.arch.layouts import sources
from ggufsmith.arch.parts.altup import (
    LAUREL_RANK,
    LAYERS_WITH_KV,
    SPARSE_LAYERS,
    STREAMS,
    AltUpAttention,
    with_altup,
)
from ggufsmith.arch.parts.feed_forward import FeedForward
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.window import Window
from ggufsmith.arch.parts.wiring import Either, Test
from ggufsmith.arch.transforms import Filled, Request, Source, Stack
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import LazyTensor


def _sparsities(layers: int, sparse: int) -> list[float]:
    return [0.95 if layer < sparse else 0.0 for layer in range(layers)]


def _derived(config: Config) -> dict[str, Any]:
    layers = config.layers
    key = "activation_sparsity_pattern"
    usual = _sparsities(layers, SPARSE_LAYERS if layers > SPARSE_LAYERS else 0)
    if config.numbers(key, usual) != _sparsities(layers, SPARSE_LAYERS):
        raise config.unsupported(key, f"llama.cpp has 0.95 in the first {SPARSE_LAYERS} layers, and then 0.")
    if config.count_or_zero("num_kv_shared_layers") != max(0, layers - LAYERS_WITH_KV):
        raise config.unsupported(
            "num_kv_shared_layers", f"llama.cpp shares in all but {LAYERS_WITH_KV} layers."
        )
    widths = config.values.get("intermediate_size")
    if isinstance(widths, list):
        if len(set(config.numbers("intermediate_size"))) != 1:
            raise config.unsupported("intermediate_size", "llama.cpp has one width for all layers.")
        widths = widths[0]
    return {"intermediate_size": widths, "sliding_window": config.count("sliding_window")}


@dataclass(frozen=True)
class _ZerosIfShared(Source):
    """llama.cpp wants the tensors that a sharing layer never reads, and transformers does not save them."""

    def build(self, request: Request) -> LazyTensor:
        if request.layer >= LAYERS_WITH_KV and not request.has(self.first_name(request)):
            return Filled(lambda config: 0).build(request)
        return super().build(request)


@dataclass(frozen=True)
class _FirstRowBeyond(Source):
    """A table that ends before the vocabulary does. transformers gives the later tokens its first row."""

    def build(self, request: Request) -> LazyTensor:
        rows, columns = request.shape
        stored = request.config.count("vocab_size_per_layer_input")
        table = super().build(request.shaped(stored, columns))
        if rows <= stored:
            return LazyTensor(request.shape, table.type, table.read)
        beyond = views.select_rows(table, np.zeros(rows - stored, np.int64))
        return views.join_rows([table, beyond], request.shape)


GEMMA3N = GEMMA4.variant(
    "gemma3n",
    "gemma3n_text",
    "Gemma3nForCausalLM",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 2,
        "intermediate_size": 16384,
        "rope_theta": 1e6,
        "rope_parameters": None,
        "final_logit_softcapping": 30.0,
        "vocab_size_per_layer_input": 262144,
        "num_kv_shared_layers": 15,
    },
    fixed={
        **{
            "hidden_act": "gelu_pytorch_tanh",
            "final_logit_softcapping": 30,
            "use_bidirectional_attention": False,
        },
        **{"altup_num_inputs": STREAMS, "altup_active_idx": 0, "altup_correct_scale": True},
        **{"laurel_rank": LAUREL_RANK, "hidden_size_per_layer_input": 256},
    },
    derive=_derived,
    stream=replace(GEMMA4.stream, fixed_cap=True),
    wiring=with_altup,
    mixer=AltUpAttention(
        Rope(scalings=("linear",)), any_head_dim=True, qk_norm=True, window=Window(5, "none")
    ),
    ffn=Either(Test(lambda s: s.layer < SPARSE_LAYERS), FeedForward("sparse_gelu"), FeedForward("gelu")),
    tensors={
        **sources("altup.", ALTUP_ROUTER="modality_router", ALTUP_ROUTER_NORM="router_norm"),
        **sources("altup.", ALTUP_PREDICTION="prediction_coefs", ALTUP_CORRECTION="correction_coefs"),
        **sources(
            "laurel.", LAUREL_DOWN="linear_left", LAUREL_UP="linear_right", LAUREL_NORM="post_laurel_norm"
        ),
        Role.ALTUP_SCALE: Source("altup.correct_output_scale", bare=True),
        Role.ALTUP_PROJECTION: Stack("altup_projections.{}"),
        Role.ALTUP_UNEMBEDDING: Stack("altup_unembed_projections.{}"),
        Role.LAYER_EMBEDDING: _FirstRowBeyond("embed_tokens_per_layer"),
        Role.ATTN_K: _ZerosIfShared("self_attn.k_proj"),
        Role.ATTN_V: _ZerosIfShared("self_attn.v_proj"),
        Role.ATTN_K_NORM: _ZerosIfShared("self_attn.k_norm"),
    },
)

FAMILIES = (GEMMA3N,)
