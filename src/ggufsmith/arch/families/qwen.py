"""Qwen 2 to 3.5."""

import numpy as np

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.families.llama import PLAIN
from ggufsmith.arch.family import NOVEMBER_2026
from ggufsmith.arch.layouts import convolution, from_a_log, piece, plus_one, shared_expert, sources
from ggufsmith.arch.parts.attention import Attention
from ggufsmith.arch.parts.feed_forward import Experts, SharedExpert
from ggufsmith.arch.parts.indexer import BlockIndexer
from ggufsmith.arch.parts.pooling import Ranker
from ggufsmith.arch.parts.recurrent import DeltaNet
from ggufsmith.arch.parts.rope import Rope
from ggufsmith.arch.parts.stream import Stream
from ggufsmith.arch.parts.window import all_slide, by_layer_types
from ggufsmith.arch.parts.wiring import Either, Sum, Test, sequential, with_deepstack
from ggufsmith.arch.transforms import (
    EitherWay,
    FirstOf,
    OverZeros,
    Reshaped,
    SelectColumns,
    Selection,
    SelectRows,
    Source,
    Stack,
)
from ggufsmith.arch.views import Order
from ggufsmith.formats.roles import Role

_LATER_LAYERS = by_layer_types(lambda config, layer: layer >= config.count_or_zero("max_window_layers"))
_EVEN_LAYERS = by_layer_types(
    lambda config, layer: layer in range(0, config.count_or_zero("max_window_layers"), 2)
)

QWEN2 = PLAIN.variant(
    "qwen2",
    "qwen2",
    "Qwen2ForCausalLM",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "qkv_bias": True,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    mixer=Attention(bias="qkv_bias", ignored_window=_LATER_LAYERS),
)

QWEN2_VL = QWEN2.variant(
    "qwen2vl",
    "qwen2_vl_text",
    "Qwen2VLForConditionalGeneration",
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8, "max_window_layers": 80},
    stream=Stream(ignored_epsilon=True),
    mixer=Attention(
        Rope(sections=(16, 24, 24), contiguous_sections=True), bias=True, ignored_window=_LATER_LAYERS
    ),
)

QWEN2_5_VL = QWEN2_VL.variant("qwen2vl", "qwen2_5_vl_text", "Qwen2_5_VLForConditionalGeneration")

_ALL_LAYERS = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_COUNT = {"num_local_experts": "num_experts"}
_SHARED = {
    **shared_expert("mlp.shared_expert"),
    Role.SHARED_SWITCH: Reshaped(Source("mlp.shared_expert_gate"), lambda hidden: (1, hidden)),
}

QWEN2_MOE = QWEN2.variant(
    "qwen2moe",
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    defaults={"num_key_value_heads": 16, "num_experts_per_tok": 4},
    spellings=_COUNT,
    fixed=_ALL_LAYERS,
    mixer=Attention(bias="qkv_bias", ignored_window=_EVEN_LAYERS),
    stream=Stream(head="own"),
    ffn=Sum((Experts(renormalize=False, fixed_norm=True), SharedExpert(switched=True))),
    tensors=_SHARED,
)


def _answers(config: Config, rows: int) -> tuple[int, Order]:
    return config.count("vocab_size"), np.array(config.numbers("answer_ids"))


QWEN3 = QWEN2.variant(
    "qwen3",
    "qwen3",
    "Qwen3ForCausalLM",
    defaults={"head_dim": 128},
    fixed={"attention_bias": False},
    mixer=Attention(any_head_dim=True, qk_norm=True, ignored_window=_LATER_LAYERS),
    stream=Stream(ranker=Ranker("last", dense=False, answers=("yes", "no"))),
    tensors={
        Role.RANK_OUTPUT: FirstOf(
            OverZeros(Source("score")),
            SelectRows(FirstOf(Source("lm_head"), Source("embed_tokens")), _answers),
        )
    },
)

QWEN3_MOE = QWEN3.variant(
    "qwen3moe",
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    defaults={"head_dim": None, "num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False},
    spellings=_COUNT,
    fixed=_ALL_LAYERS,
    mixer=Attention(any_head_dim=True, qk_norm=True, ignored_window=all_slide),
    stream=PLAIN.stream,
    ffn=Experts(fixed_norm=True),
)


_VL_ATTENTION = Attention(Rope(sections=(24, 20, 20)), any_head_dim=True, qk_norm=True)
_VL_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}

QWEN3_VL = QWEN3.variant(
    "qwen3vl",
    "qwen3_vl_text",
    "Qwen3VLForConditionalGeneration",
    defaults=_VL_DEFAULTS,
    wiring=with_deepstack,
    mixer=_VL_ATTENTION,
)

_FUSED_EXPERTS = EitherWay(Source("mlp.experts.gate_up_proj", bare=True))

QWEN3_VL_MOE = QWEN3_MOE.variant(
    "qwen3vlmoe",
    "qwen3_vl_moe_text",
    "Qwen3VLMoeForConditionalGeneration",
    defaults={
        **_VL_DEFAULTS,
        "num_key_value_heads": 16,
        "num_experts_per_tok": 4,
        "tie_word_embeddings": True,
    },
    wiring=with_deepstack,
    mixer=_VL_ATTENTION,
    ffn=Experts(),
    tensors={
        Role.EXPERT_GATE: FirstOf(Stack("mlp.experts.{}.gate_proj"), SelectRows(_FUSED_EXPERTS, piece(0, 2))),
        Role.EXPERT_UP: FirstOf(Stack("mlp.experts.{}.up_proj"), SelectRows(_FUSED_EXPERTS, piece(1, 2))),
        Role.EXPERT_DOWN: FirstOf(
            Stack("mlp.experts.{}.down_proj"), EitherWay(Source("mlp.experts.down_proj", bare=True))
        ),
    },
)


def hybrid(recurrent: DeltaNet, rope: Rope, indexer: BlockIndexer | None = None) -> Either:
    def keys(config: Config) -> Keys:
        interval = config.period("linear_attention", config.count("full_attention_interval", 4))
        config.require_layers(interval > 1, "recurrent")
        config.require_layers(interval <= config.layers, "attention")
        return {"full_attention_interval": interval}

    test = Test(
        lambda s: s.layer < s.layers and (s.layer + 1) % s.count("full_attention_interval", 4) > 0, keys
    )
    return Either(
        test, recurrent, Attention(rope, any_head_dim=True, qk_norm=True, gated=True, indexer=indexer)
    )


def _heads(config: Config) -> tuple[int, int, int]:
    """Key heads, value heads for each, and their size."""
    groups = config.count("linear_num_key_heads")
    return groups, config.count("linear_num_value_heads") // groups, config.count("linear_key_head_dim")


def _ungrouped(*parts: int) -> Selection:
    """Some of the queries, keys, values and gates, from a matrix that has all four together for each key
    head.
    """

    def select(config: Config, rows: int) -> tuple[int, Order]:
        groups, each, size = _heads(config)
        stored = np.arange(groups * (2 + 2 * each) * size).reshape(groups, -1, size)
        four = np.split(stored, [1, 2, 2 + each], 1)
        return stored.size, np.concatenate([four[part].ravel() for part in parts])

    return select


def _tiled(*, after_keys: bool = False) -> Selection:
    """Value head j of key head k moves from k * each + j to j * groups + k."""

    def select(config: Config, rows: int) -> tuple[int, Order]:
        groups, each, size = _heads(config)
        kept = 2 * groups * size * after_keys
        moved = np.arange(kept, rows).reshape(groups, each, -1).swapaxes(0, 1)
        return rows, np.concatenate([np.arange(kept), moved.ravel()])

    return select


_NORMS = {
    Role.OUTPUT_NORM: "norm",
    Role.ATTN_NORM: "input_layernorm",
    Role.ATTN_POST_NORM: "post_attention_layernorm",
    Role.ATTN_Q_NORM: "self_attn.q_norm",
    Role.ATTN_K_NORM: "self_attn.k_norm",
}
_CONVOLUTION = convolution("linear_attn.conv1d")
_DT_BIAS = Source("linear_attn.dt_bias", bare=True)
_A = from_a_log(Source("linear_attn.A_log", bare=True))

QWEN3_NEXT = PLAIN.variant(
    "qwen3next",
    "qwen3_next",
    "Qwen3NextForCausalLM",
    defaults={
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "num_key_value_heads": 2,
        "linear_conv_kernel_dim": 4,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    },
    spellings=_COUNT,
    fixed={"attention_bias": False, **_ALL_LAYERS},
    wiring=sequential(ffn_norms=(Role.ATTN_POST_NORM, None)),
    mixer=hybrid(DeltaNet(), Rope(partial=True)),
    ffn=Sum((Experts(fixed_norm=True), SharedExpert(switched=True))),
    tensors={
        **{role: plus_one(module) for role, module in _NORMS.items()},
        **sources("linear_attn.", SSM_BETA_ALPHA="in_proj_ba", SSM_NORM="norm", SSM_OUT="out_proj"),
        Role.ATTN_QKV: SelectRows(Source("linear_attn.in_proj_qkvz"), _ungrouped(0, 1, 2)),
        Role.ATTN_GATE: SelectRows(Source("linear_attn.in_proj_qkvz"), _ungrouped(3)),
        Role.SSM_CONV: _CONVOLUTION,
        Role.SSM_DT_BIAS: _DT_BIAS,
        Role.SSM_A: _A,
        **_SHARED,
        Role.MTP_PROJECTION: Source("mtp.fc", outside=True),
        Role.MTP_TOKEN_NORM: plus_one("mtp.pre_fc_norm_embedding", outside=True),
        Role.MTP_STATE_NORM: plus_one("mtp.pre_fc_norm_hidden", outside=True),
        Role.MTP_HEAD_NORM: plus_one("mtp.norm", outside=True),
    },
    mtp_layer="mtp.layers.{extra}.",
    mtp_since=NOVEMBER_2026,
)


QWEN35_MOE = QWEN3_NEXT.variant(
    "qwen35moe",
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    defaults={"num_experts_per_tok": 8},
    mixer=hybrid(DeltaNet(tiled=True), Rope(partial=True, sections=(11, 11, 10))),
    ffn=Sum((Experts(), SharedExpert(switched=True))),
    tensors={
        Role.ATTN_QKV: SelectRows(Source("linear_attn.in_proj_qkv"), _tiled(after_keys=True)),
        Role.SSM_CONV: SelectRows(_CONVOLUTION, _tiled(after_keys=True)),
        Role.ATTN_GATE: SelectRows(Source("linear_attn.in_proj_z"), _tiled()),
        Role.SSM_ALPHA: SelectRows(Source("linear_attn.in_proj_a"), _tiled()),
        Role.SSM_BETA: SelectRows(Source("linear_attn.in_proj_b"), _tiled()),
        Role.SSM_DT_BIAS: SelectRows(_DT_BIAS, _tiled()),
        Role.SSM_A: SelectRows(_A, _tiled()),
        Role.SSM_OUT: SelectColumns(Source("linear_attn.out_proj"), _tiled()),
    },
    mtp_since="",
)

QWEN35 = QWEN35_MOE.variant(
    "qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM", defaults={"num_key_value_heads": 4}, ffn=PLAIN.ffn
)

FAMILIES = (
    QWEN2,
    QWEN2_VL,
    QWEN2_5_VL,
    QWEN2_MOE,
    QWEN3,
    QWEN3_MOE,
    QWEN3_VL,
    QWEN3_VL_MOE,
    QWEN3_NEXT,
    QWEN35,
    QWEN35_MOE,
)
