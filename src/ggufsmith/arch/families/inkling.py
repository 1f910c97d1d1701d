"""Inkling 2, and its looped form."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.family import NOVEMBER_2026, Family
from ggufsmith.arch.layouts import convolution, sources
from ggufsmith.arch.parts.depth import MESSAGES, Loop, control, over_depth
from ggufsmith.arch.parts.feed_forward import Experts
from ggufsmith.arch.parts.relative import Convolved, RelativeAttention
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.transforms import (
    FirstOf,
    Rearranged,
    Request,
    Rule,
    SelectRows,
    Source,
    Transposed,
    Unpadded,
    require_one_type,
)
from ggufsmith.arch.views import join_rows, select_rows
from ggufsmith.formats.roles import Role
from ggufsmith.formats.source import LazyTensor


def _derived(config: Config) -> dict[str, Any]:
    types = ["hybrid_sliding" if (layer + 1) % 6 else "hybrid" for layer in range(config.layers)]
    config.one_of(
        "local_layer_ids",
        [i for i, x in enumerate(config.values.get("layer_types") or types) if x != "hybrid"],
    )
    tokens = config.count("unpadded_vocab_size")
    rows = config.count("vocab_size")
    if tokens > rows:
        raise config.invalid("unpadded_vocab_size", "at most vocab_size")
    fixed = {"tie_word_embeddings": False, "norm_topk_prob": True, "n_group": 1, "topk_group": 1}
    return {
        **fixed,
        "vocab_size": tokens,
        "padded_rows": rows,
        "layer_types": config.values.get("layer_types") or types,
    }


def _by_token(module: str) -> Rule:
    return Unpadded(Source(module), lambda config, rows: config.count("padded_rows"))


def _taps(module: str) -> Rule:
    """Beside taps that depend on the token, the others are stored with the latest first."""
    latest_first = Source(f"{module}.static_w", bare=True)
    return FirstOf(
        convolution(module), Rearranged(latest_first, lambda *shape: shape[::-1], lambda x: x[::-1].T)
    )


def _bare(**names: str) -> dict[Role, Rule]:
    return {
        Role[role]: Source(name, bare=True, outside=name.startswith("attn_res"))
        for role, name in names.items()
    }


# transformers renames attention's matrices as it loads them, and so an adapter does.
_LOADED_AS = {"q_proj.linear": "wq_du", "([kv])_proj.linear": r"w\1_dv", "o_proj.linear": "wo_ud"}
_LOADED_AS |= {
    "o_proj.gate_proj": "gate_attn",
    "sink_proj": "attn_sink_proj",
    "relative_position_bias.linear": "wr_du",
}
_LOADED_AS |= {"([kv])_proj.sconv.weight_proj.weight": r"\1_sconv.weight_proj"}
_STREAM = Stream(embedding_norm=Role.EMBEDDING_NORM, normed_images=False, padded=True, head="own", softcap=30)
_EXPERTS = Experts(
    "capped",
    up=Role.EXPERT_GATE_UP,
    fused=True,
    sigmoid=True,
    correction=True,
    stated=True,
    fixed_norm=True,
    fixed_scoring=True,
)

INKLING2 = Family(
    "inkling2",
    "inkling2_text",
    "Inkling2ForCausalLM",
    defaults={
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-6,
        "unpadded_vocab_size": 200058,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "sliding_window_size": 1024,
        "d_rel": 16,
        "rel_extent": 1024,
        "swa_num_attention_heads": 48,
        "swa_num_key_value_heads": 8,
        "swa_head_dim": 128,
        "conv_kernel_size": 4,
        "log_scaling_n_floor": 128000,
        "log_scaling_alpha": 0.1,
        "n_layers_per_attn_res_block": 6,
        "qk_l2_clip_threshold": 512**0.5,
        "rel_l2_clip_threshold": 8.0,
        "final_logit_softcapping": 30.0,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 8.0,
        "mlp_gate_softcap": 4.0,
        "mlp_up_softcap": 25.0,
    },
    spellings={
        "num_local_experts": "n_routed_experts",
        "routed_scaling_factor": "route_scale",
        "sliding_window_size": "sliding_window",
        "conv_kernel_size": "sconv_kernel_size",
        "max_position_embeddings": "model_max_length",
        "moe_intermediate_size": "intermediate_size",
    },
    fixed={
        "scoring_func": "sigmoid",
        "n_shared_experts": 0,
        **dict.fromkeys(("use_value_norm_no_gamma", "attn_res_normalize_values", "use_gate_bias"), True),
    },
    derive=_derived,
    more_keys=lambda config: {"vocab_size_unpadded": config.count("vocab_size")},
    stream=_STREAM,
    wiring=over_depth(),
    mixer=Convolved((RelativeAttention(),), Role.ATTN_POST_CONV),
    ffn=Convolved((_EXPERTS,), Role.FFN_POST_CONV),
    tensors={
        Role.EMBEDDING: _by_token("embed"),
        Role.OUTPUT: FirstOf(_by_token("unembed"), _by_token("lm_head")),
        **sources(
            EMBEDDING_NORM="embed_norm", OUTPUT_NORM="norm", ATTN_NORM="attn_norm", FFN_NORM="mlp_norm"
        ),
        **{Role(f"attn_{x}_inp_norm"): Source(f"{x}_input_norm") for x in "qkv"},
        **sources("attn.", ATTN_Q="wq_du", ATTN_K="wk_dv", ATTN_V="wv_dv", ATTN_OUTPUT="wo_ud"),
        **sources("attn.", ATTN_REL="wr_du", ATTN_GATE="gate_attn", ATTN_SINK_PROJ="attn_sink_proj"),
        **_bare(ATTN_Q_CLIP="attn.q_l2_clip.scale", ATTN_REL_CLIP="attn.rel_l2_clip.scale"),
        Role.ATTN_REL_BIAS: Transposed(Source("attn.rel_logits_proj.proj", bare=True)),
        **{Role(f"attn_{x}_conv"): _taps(f"attn.{x}_sconv") for x in "kv"},
        **{Role(f"attn_{x}_conv_proj"): Source(f"attn.{x}_sconv.weight_proj", bare=True) for x in "kv"},
        Role.ATTN_POST_CONV: convolution("attn_sconv"),
        Role.FFN_POST_CONV: convolution("mlp_sconv"),
        **_bare(
            ATTN_DEPTH_QUERY="attn_res.attn_queries.<previous>",
            FFN_DEPTH_QUERY="attn_res.mlp_queries.<layer>",
        ),
        **_bare(OUTPUT_DEPTH_QUERY="attn_res.output_query"),
        **_bare(
            ROUTER="mlp.gate.weight", ROUTER_CORRECTION="mlp.gate.bias", EXPERT_DOWN="mlp.experts.w2_weight"
        ),
        Role.EXPERT_GATE_UP: SelectRows(
            Source("mlp.experts.w13_weight", bare=True),
            lambda config, rows: (rows, np.arange(rows).reshape(-1, 2).T.ravel()),
        ),
    },
    renames={f"self_attn.{loaded}": f"attn.{stored}" for loaded, stored in _LOADED_AS.items()},
    dropped=".*(markov_head|nextn_predict)",
    fixed_vocabulary=True,
    since=NOVEMBER_2026,
)

_SPAN = {
    "core_start": "layer_index_start",
    "core_end": "layer_index_end",
    "num_passes": "num_passes",
    "gate_rank": "gate_rank",
}


def _looped(config: Config) -> dict[str, Any]:
    loop = Config(config.label, config.section("loop_config"))
    loop.one_of("is_varloop", False)
    return _derived(config) | {
        f"loop_{ours}": loop.count(key) for key, ours in _SPAN.items() if loop.has(key)
    }


@dataclass(frozen=True)
class _MessageQueries:
    """The rule for a layer's message queries.

    One table has those for queries and experts, and another the rest.
    """

    def first_name(self, request: Request) -> str:
        return "middle_cycle_cross_pass_queries"

    def build(self, request: Request) -> LazyTensor:
        start, end = (request.config.count(f"loop_layer_index_{x}") for x in ("start", "end"))
        shape = (2 * (end - start), request.shape[1])
        row = 2 * (request.layer - start)
        outer, inner = (request.take(f"middle_cycle_cross_pass_{x}queries", shape) for x in ("", "kv_"))
        require_one_type((outer, inner), self.first_name(request))
        picked = (outer, [0]), (inner, [0, 1]), (outer, [1])
        return join_rows([select_rows(table, np.array(rows), row) for table, rows in picked], request.shape)


INKLING2_LOOP = INKLING2.variant(
    "inkling2_loop",
    "inkling2_loop_text",
    "Inkling2LoopForCausalLM",
    defaults={
        "swa_num_attention_heads": 24,
        "log_scaling_n_floor": 8192,
        "loop_layer_index_start": 6,
        "loop_layer_index_end": 18,
        "loop_num_passes": 3,
        "loop_gate_rank": 64,
    },
    fixed={"rms_norm_eps": 1e-6},
    derive=_looped,
    renames={
        **INKLING2.renames,
        **{"q_message_gate": "attn_message_gate", r"message_gate_proj\.weight": "gain_weight"},
        **{r"(down|forget)_(gate_)?proj\.weight": r"\1_weight", "([a-z]+)_message_gate": r"controllers.\1"},
    },
    stream=replace(_STREAM, loop=Loop()),
    wiring=over_depth(Loop()),
    mixer=Convolved((RelativeAttention(Loop()),), Role.ATTN_POST_CONV),
    tensors={
        Role.LOOP_QUERY: _MessageQueries(),
        **{
            control(message, name): Source(f"controllers.{own}.{name}_weight", bare=True)
            for message, own in zip(MESSAGES, ("attn", "k", "v", "mlp"), strict=True)
            for name in ("down", "gain", "forget")
        },
    },
)

FAMILIES = INKLING2, INKLING2_LOOP
