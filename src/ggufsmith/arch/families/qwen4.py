"""Qwen3.8-Flash-Next: Qwen 3.5 with hyper-connections, an indexer and n-gram embeddings."""

from typing import Any

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.qwen import QWEN3_NEXT, QWEN35_MOE, hybrid
from ggufsmith.arch.family import NOVEMBER_2026, OCTOBER_2026
from ggufsmith.arch.layouts import convolution, plus_one, sources
from ggufsmith.arch.parts.hyper import GatedStreams, hyper_connected
from ggufsmith.arch.parts.indexer import BlockIndexer
from ggufsmith.arch.parts.ngrams import MULTIPLIERS, OFFSETS, SIZES, NgramInput
from ggufsmith.arch.parts.recurrent import DeltaNet
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.transforms import FirstOf, Rule, SelectRows, Shards, SideBySide, Source, Unpadded
from ggufsmith.arch.views import Order
from ggufsmith.formats.roles import Role


def _qwen4(config: Config) -> dict[str, Any]:
    if config.has("layer_types"):
        # transformers 5.17 saves indexed attention as "qwen_sparse_attention".
        types = config.layer_types(
            "linear_attention", "indexed_attention", "qwen_sparse_attention", "full_attention"
        )
        attending = [type != "linear_attention" for type in types]
    else:
        attending = [(i + 1) % config.count("full_attention_interval", 4) == 0 for i in range(config.layers)]
    if config.values.get("output_gate_type") != "sigmoid":
        raise config.unsupported("output_gate_type", "llama.cpp gates this family's delta-net by a sigmoid.")
    types = ["full_attention" if attends else "linear_attention" for attends in attending]
    return {"attending": attending, "layer_types": types}


def _hash_constants(config: Config) -> dict[str, str]:
    names = {
        MULTIPLIERS: "layer_multipliers",
        OFFSETS: "ngram_heads_offsets",
        SIZES: "ngram_heads_vocab_sizes",
    }
    layers = config.numbers("ple_layer_ids", [])
    return {key: f"layers.{n - 1}.ple.ple_embedding.{name}" for n in layers for key, name in names.items()}


def _padded_table(config: Config, rows: int) -> int:
    return rows + -rows % config.count("make_ngram_vocab_size_divisible_by", 128)


def _gated_streams(prefix: str, module: str, *, outside: bool = False) -> dict[Role, Rule]:
    """The rules for a hyper-connection's tensors. A hyper-connection `outside` a layer ends the streams."""
    rules = {"norm": plus_one(f"{module}.hc_norm", outside=outside)}
    rules |= {name: Source(f"{module}.input_mix_weight_{name}", outside=outside) for name in ("down", "up")}
    rules |= {} if outside else {"inject": Source(f"{module}.block_inject_weight")}
    return {Role(f"{prefix}_{name}"): rule for name, rule in rules.items()}


def _of_the_indexer(*, keys: bool) -> Rule:
    def select(config: Config, rows: int) -> tuple[int, Order]:
        stored = (config.count("index_n_heads") + 1) * config.count("index_head_dim")
        return stored, np.arange(rows) + (stored - rows) * keys

    return SelectRows(Source("self_attn.indexer.index_qk_proj"), select)


_TABLE = "layers.<layer>.ple.ple_embedding.ngram_embedding"

QWEN4_EXP = QWEN35_MOE.variant(
    "qwen4exp",
    "qwen4_exp_text",
    "Qwen4ExpForCausalLM",
    defaults={
        "num_experts_per_tok": 10,
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ple_conv_kernel_size": 4,
        "split_ngram_parts": 512,
    },
    spellings={
        "index_n_heads": "indexer_n_heads",
        "index_head_dim": "indexer_head_dim",
        "index_topk": "indexer_budget",
    },
    derive=_qwen4,
    constants=_hash_constants,
    stream=Stream(final_norm=None),
    wiring=lambda mixer, ffn: hyper_connected(GatedStreams, mixer, ffn, NgramInput()),
    mixer=hybrid(
        DeltaNet(tiled=True, sigmoid=True), Rope(partial=True, sections=(11, 11, 10)), BlockIndexer()
    ),
    ffn=QWEN3_NEXT.ffn,
    tensors={
        **_gated_streams("hc_attn", "attn_hyper_connection"),
        **_gated_streams("hc_ffn", "mlp_hyper_connection"),
        **_gated_streams("output_hc", "hyper_connection_mixer", outside=True),
        **_gated_streams("nextn.hc_head", "mtp.hyper_connection_mixer", outside=True),
        Role.MTP_PROJECTION: SideBySide(
            *(Source(f"mtp.fc_{x}", outside=True) for x in ("embedding", "hidden"))
        ),
        Role.BLOCK_INDEXER_Q: _of_the_indexer(keys=False),
        Role.BLOCK_INDEXER_K: _of_the_indexer(keys=True),
        **{Role(f"indexer.{x}_norm"): plus_one(f"self_attn.indexer.{x}_layernorm") for x in "qk"},
        **sources("ple.", NGRAM_KEY="key_proj", NGRAM_VALUE="value_proj"),
        **{Role(f"ple_norm_{x}"): plus_one(f"ple.norm_{x}") for x in ("key", "query", "conv")},
        Role.NGRAM_CONV1D: convolution("ple.conv1d"),
        Role.LAYER_EMBEDDING: Unpadded(
            FirstOf(Shards(f"{_TABLE}.shard_{{}}", key="split_ngram_parts"), Source(_TABLE)),
            _padded_table,
        ),
    },
    mtp_since=NOVEMBER_2026,
    fixed_vocabulary=True,
    since=OCTOBER_2026,
)

FAMILIES = (QWEN4_EXP,)
