"""DeepSeek V4 and V4.1."""

from dataclasses import dataclass, replace
from typing import Any

from ggufsmith.arch import views
from ggufsmith.arch.config import Config
from ggufsmith.arch.engram import engram_keys
from ggufsmith.arch.family import NOVEMBER_2026, Family
from ggufsmith.arch.layouts import experts, sources
from ggufsmith.arch.parts.compressed import COARSE, FINE, CompressedAttention
from ggufsmith.arch.parts.feed_forward import HashedExperts, SharedExpert
from ggufsmith.arch.parts.hyper import LaggedStreams, MixedStreams, hyper_connected
from ggufsmith.arch.parts.ngrams import Engram
from ggufsmith.arch.parts.shared_compression import SharedCompression
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.wiring import Normed, Sum
from ggufsmith.arch.transforms import FirstOf, Product, Request, Reshaped, Rule, Source, require_one_type
from ggufsmith.base.arrays import Bytes
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN
from ggufsmith.formats.blocks import MXFP4
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import LazyTensor

_BLOCKS = {"compressed_sparse_attention": FINE, "heavily_compressed_attention": COARSE}


def _ratios(config: Config) -> list[int]:
    config.one_of("compress_rates", _BLOCKS)
    if config.has("layer_types"):
        return [_BLOCKS.get(type, 0) for type in config.layer_types("sliding_attention", *_BLOCKS)]
    usual = [FINE if layer > 2 and layer % 2 else COARSE for layer in range(config.layers)]
    return config.numbers("compress_ratios", usual)[: config.layers]


def _hash_layers(config: Config) -> dict[str, int]:
    if not config.has("mlp_layer_types"):
        return {}
    kinds = config.layer_types("hash_moe", "moe", key="mlp_layer_types")
    if kinds != sorted(kinds):
        raise config.unsupported("mlp_layer_types", "llama.cpp needs the hashed layers first.")
    return {"num_hash_layers": kinds.count("hash_moe")}


def _ropes(config: Config) -> dict[str, Any]:
    """The two RoPEs. Only layers with compressed KV are scaled, and they have a base of their own."""
    given = Config(config.label, config.section("rope_scaling") or config.section("rope_parameters"))
    main, scaled = (Config(config.label, given.section(key)) for key in ("main", "compress"))
    rotary_factor = config.real(
        "partial_rotary_factor", config.real("qk_rope_head_dim", config.head_dim / 8) / config.head_dim
    )
    if not (main.values and scaled.values):
        scaled = Config(config.label, {"attention_factor": 1, **given.values, "rope_theta": None})
    main.one_of("rope_type", "default")
    rotary_factor = main.real("partial_rotary_factor", rotary_factor)
    scaled.one_of("partial_rotary_factor", rotary_factor)
    if "yarn" in map(scaled.values.get, ("rope_type", "type")) and scaled.values.get("attention_factor") != 1:
        raise scaled.unsupported("attention_factor", "llama.cpp takes it for 1 in this family.")
    own = {
        "rope_theta": main.real("rope_theta", config.real("rope_theta")),
        "partial_rotary_factor": rotary_factor,
    }
    return {
        "rope_scaling": {**scaled.values, **own, **dict.fromkeys(("attention_factor", "mscale"))},
        "compress_rope_theta": scaled.real("rope_theta", config.real("compress_rope_theta")),
    }


def _derived(config: Config) -> dict[str, Any]:
    width = config.count("moe_intermediate_size")
    return {
        **_ropes(config),
        **_hash_layers(config),
        "compress_ratios": _ratios(config),
        "intermediate_size": width,
    }


def _compressor(owner: str, module: str) -> dict[Role, Rule]:
    names = {"kv": "wkv", "gate": "wgate", "ape": "ape", "norm": "norm"}
    return {
        Role(f"{owner}_compressor_{x}"): Source(f"{module}.{name}", bare=x == "ape")
        for x, name in names.items()
    }


@dataclass(frozen=True)
class _ExpertNumbers(Source):
    def build(self, request: Request) -> LazyTensor:
        table = super().build(request)

        def read(start: int, stop: int) -> Bytes:
            rows = table.read(start, stop)
            numbers = rows.view("<u4")
            if numbers.max() >= request.config.count("num_local_experts"):
                raise InputError(
                    f"{self.first_name(request)} lists experts that the model lacks", DOWNLOAD_AGAIN
                )
            return rows

        return replace(table, read=read)


def _connections(name: str) -> dict[Role, Rule]:
    ending = FirstOf(Source(f"hc_head_{name}", bare=True), Source(f"hc_head.hc_{name}", bare=True))
    own = (Role(f"hc_{side}_{name}") for side in ("attn", "ffn"))
    return {Role(f"output_hc_{name}"): ending, **{role: Source(role, bare=True) for role in own}}


# transformers renames its matrices as it loads them, and so an adapter does.
_LOADED_AS = {"self_attn": "attn", r"\.mlp\.": ".ffn.", r"scorer\.": "", r"compressor\.indexer": "indexer"}
_LOADED_AS |= {r"indexer\.(kv|gate)_proj": r"indexer.compressor.\1_proj", "([qo])_([ab])_proj": r"w\1_\2"}
_LOADED_AS |= {
    f"shared_experts.{x}_proj": f"shared_experts.w{n}" for n, x in enumerate(("gate", "down", "up"), 1)
}
_LOADED_AS |= {r"(attn|compressor)\.(kv|gate)_proj": r"\1.w\2"}

DEEPSEEK4 = Family(
    "deepseek4",
    "deepseek_v4",
    "DeepseekV4ForCausalLM",
    defaults={
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-6,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "rope_theta": 1e4,
        "compress_rope_theta": 16e4,
        "sliding_window": 128,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "hc_count": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "swiglu_limit": 10.0,
        "num_hash_layers": 3,
        "num_experts_per_tok": 6,
        "routed_scaling_factor": 1.5,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
    },
    spellings={"num_local_experts": "n_routed_experts", "hc_count": "hc_mult"},
    fixed={
        "scoring_func": "sqrtsoftplus",
        "norm_topk_prob": True,
        "mlp_bias": False,
        "n_shared_experts": 1,
        "n_group": 1,
        "hc_count": 4,
        "compress_rate_csa": FINE,
        "compress_rate_hca": COARSE,
    },
    derive=_derived,
    stream=Stream(head="own"),
    wiring=lambda mixer, ffn: hyper_connected(
        MixedStreams, Normed((mixer,), Role.ATTN_NORM), Normed((ffn,), Role.FFN_NORM)
    ),
    mixer=CompressedAttention(),
    ffn=Sum((HashedExperts("limited"), SharedExpert("limited", counted=True))),
    tensors={
        Role.EMBEDDING: FirstOf(Source("embed"), Source("embed_tokens")),
        Role.OUTPUT: FirstOf(Source("head"), Source("lm_head")),
        **sources(OUTPUT_NORM="norm", ATTN_NORM="attn_norm", FFN_NORM="ffn_norm", ROUTER="ffn.gate"),
        **sources("attn.", LATENT_Q_DOWN="wq_a", LATENT_Q_NORM="q_norm", LATENT_Q_UP="wq_b"),
        **sources("attn.", SHARED_KV="wkv", ATTN_OUTPUT_UP="wo_b"),
        Role.LATENT_NORM: FirstOf(Source("attn.kv_norm"), Source("attn.norm")),
        Role.ATTN_SINKS: Source("attn.attn_sink", bare=True),
        Role.ATTN_OUTPUT_DOWN: Reshaped(
            Source("attn.wo_a"), lambda groups, rank, width: (groups * rank, width)
        ),
        **_compressor("attn", "attn.compressor"),
        **_compressor("indexer", "attn.indexer.compressor"),
        **sources("attn.indexer.", INDEXER_Q_UP="wq_b", INDEXER_WEIGHTS="weights_proj"),
        **(_connections("fn") | _connections("base") | _connections("scale")),
        Role.ROUTER_CORRECTION: Source("ffn.gate.bias", bare=True),
        Role.EXPERTS_BY_TOKEN: _ExpertNumbers("ffn.gate.tid2eid", bare=True),
        **experts("ffn.experts", ("w1", "w3", "w2")),
        **sources("ffn.shared_experts.", SHARED_GATE="w1", SHARED_UP="w3", SHARED_DOWN="w2"),
    },
    renames=_LOADED_AS,
    fixed_vocabulary=True,
    carried=MXFP4,
    since=NOVEMBER_2026,
)


def _derived_41(config: Config) -> dict[str, Any]:
    return {
        **_ropes(config),
        "compress_ratios": config.numbers("compress_ratios")[: config.layers],
        "intermediate_size": config.count("moe_intermediate_size"),
        "tie_word_embeddings": False,
    }


@dataclass(frozen=True)
class _EngramTables(Source):
    """The tables of all of Engram's layers, one after another."""

    def first_name(self, request: Request) -> str:
        return super().first_name(replace(request, layer=request.config.numbers("engram_layer_ids")[0]))

    def build(self, request: Request) -> LazyTensor:
        layers, heights = map(request.config.numbers, ("engram_layer_ids", "engram_num_embeddings"))
        tables = [
            request.take(Source.first_name(self, replace(request, layer=layer)), (rows, request.shape[1]))
            for layer, rows in zip(layers, heights, strict=True)
        ]
        require_one_type(tables, self.first_name(request))
        return views.join_rows(tables, request.shape)


DEEPSEEK41 = DEEPSEEK4.variant(
    "deepseek41",
    "deepseek_v41_text",
    "DeepseekV41ForCausalLM",
    defaults={"num_hash_layers": 0, "engram_pad_token_id": 2},
    fixed={"num_hash_layers": 0, "gate_temp": 1},
    derive=_derived_41,
    token_keys=engram_keys,
    wiring=lambda mixer, ffn: hyper_connected(
        LaggedStreams, Normed((mixer,), Role.ATTN_NORM), Normed((ffn,), Role.FFN_NORM), Engram()
    ),
    mixer=SharedCompression(),
    ffn=Sum((HashedExperts("limited", renormalizes_one=False), SharedExpert("limited", counted=True))),
    tensors={
        **sources("attn.indexer.", INDEXER_K="wk", INDEXER_K_NORM="k_norm"),
        Role.LAYER_EMBEDDING: _EngramTables("layers.<layer>.engram.embed", outside=True),
        Role.ENGRAM_KV: Source("engram.wkv"),
        Role.ENGRAM_GATE: Product(*(Source(f"engram.{x}_weight", bare=True) for x in "qk")),
    },
    dropped=r"^(vision\.|aligner\.|image_|mtp\.).*|.*\.bias_vl$",
    in_transformers=False,
)

FAMILIES = DEEPSEEK4, DEEPSEEK41
