"""What a tensor is for, as its GGUF name tells."""

import re
from enum import StrEnum
from itertools import takewhile


class Role(StrEnum):
    EMBEDDING = "token_embd"
    EMBEDDING_NORM = "token_embd_norm"
    POSITIONS = "position_embd"
    TOKEN_TYPES = "token_types"
    OUTPUT_NORM = "output_norm"
    OUTPUT = "output"
    ROPE_DIVISORS = "rope_freqs"
    ROPE_LONG = "rope_factors_long"
    ROPE_SHORT = "rope_factors_short"
    LAYER_EMBEDDING = "per_layer_token_embd"
    LAYER_PROJECTION = "per_layer_model_proj"
    LAYER_PROJECTION_NORM = "per_layer_proj_norm"
    POOLED_UP = "dense_2"
    POOLED_DOWN = "dense_3"
    RANK_DENSE = "cls"
    RANK_NORM = "cls.norm"
    RANK_OUTPUT = "cls.output"
    HC_HEAD_NORM = "output_hc_norm"
    HC_HEAD_DOWN = "output_hc_down"
    HC_HEAD_UP = "output_hc_up"
    HC_HEAD_FN = "output_hc_fn"
    HC_HEAD_BASE = "output_hc_base"
    HC_HEAD_SCALE = "output_hc_scale"
    OUTPUT_DEPTH_QUERY = "output_res_query"
    ALTUP_PROJECTION = "altup_proj"
    ALTUP_UNEMBEDDING = "altup_unembd_proj"
    DRAFT_INPUT = "nextn.pre_projection"
    DRAFT_OUTPUT = "nextn.post_projection"
    DRAFT_FEATURES = "fc"
    DRAFT_FEATURE_NORM = "enc.output_norm"
    # All from here on are in a layer.
    ATTN_NORM = "attn_norm"
    ATTN_NORM_2 = "attn_norm_2"
    ATTN_Q = "attn_q"
    ATTN_K = "attn_k"
    ATTN_V = "attn_v"
    ATTN_QKV = "attn_qkv"
    ATTN_QKV_GATE = "attn_qkv_gate"
    ATTN_Q_NORM = "attn_q_norm"
    ATTN_K_NORM = "attn_k_norm"
    ATTN_GATE = "attn_gate"
    ATTN_SINKS = "attn_sinks"
    ATTN_OUTPUT = "attn_output"
    ATTN_OUTPUT_NORM = "attn_output_norm"
    ATTN_POST_NORM = "post_attention_norm"
    LATENT_Q_DOWN = "attn_q_a"
    LATENT_Q_NORM = "attn_q_a_norm"
    LATENT_Q_UP = "attn_q_b"
    LATENT_DOWN = "attn_kv_a_mqa"
    LATENT_NORM = "attn_kv_a_norm"
    LATENT_K = "attn_k_b"
    LATENT_V = "attn_v_b"
    ATTN_Q_INP_NORM = "attn_q_inp_norm"
    ATTN_K_INP_NORM = "attn_k_inp_norm"
    ATTN_V_INP_NORM = "attn_v_inp_norm"
    ATTN_K_CONV = "attn_k_conv"
    ATTN_V_CONV = "attn_v_conv"
    ATTN_K_CONV_PROJ = "attn_k_conv_proj"
    ATTN_V_CONV_PROJ = "attn_v_conv_proj"
    ATTN_POST_CONV = "attn_post_conv"
    ATTN_Q_CLIP = "attn_q_clip"
    ATTN_REL = "attn_rel"
    ATTN_REL_CLIP = "attn_rel_clip"
    ATTN_REL_BIAS = "attn_rel_bias"
    ATTN_SINK_PROJ = "attn_sink_proj"
    ATTN_DEPTH_QUERY = "attn_res_query"
    SHARED_KV = "attn_kv"
    ATTN_OUTPUT_DOWN = "attn_output_a"
    ATTN_OUTPUT_UP = "attn_output_b"
    ATTN_COMPRESSOR_KV = "attn_compressor_kv"
    ATTN_COMPRESSOR_GATE = "attn_compressor_gate"
    ATTN_COMPRESSOR_APE = "attn_compressor_ape"
    ATTN_COMPRESSOR_NORM = "attn_compressor_norm"
    INDEXER_COMPRESSOR_KV = "indexer_compressor_kv"
    INDEXER_COMPRESSOR_GATE = "indexer_compressor_gate"
    INDEXER_COMPRESSOR_APE = "indexer_compressor_ape"
    INDEXER_COMPRESSOR_NORM = "indexer_compressor_norm"
    INDEXER_Q_UP = "indexer.attn_q_b"
    INDEXER_K = "indexer.attn_k"
    INDEXER_WEIGHTS = "indexer.proj"
    INDEXER_Q_NORM = "indexer.q_norm"
    INDEXER_K_NORM = "indexer.k_norm"
    BLOCK_INDEXER_Q = "indexer.q_proj"
    BLOCK_INDEXER_K = "indexer.k_proj"
    SSM_IN = "ssm_in"
    SSM_CONV = "ssm_conv1d"
    SSM_Q_CONV = "ssm_conv1d_q"
    SSM_K_CONV = "ssm_conv1d_k"
    SSM_V_CONV = "ssm_conv1d_v"
    SSM_F_DOWN = "ssm_f_a"
    SSM_F_UP = "ssm_f_b"
    SSM_GATE = "ssm_g_a"
    SSM_GATE_UP = "ssm_g_b"
    SSM_X = "ssm_x"
    SSM_DT = "ssm_dt"
    SSM_DT_BIAS = "ssm_dt.bias"
    SSM_ALPHA = "ssm_alpha"
    SSM_BETA = "ssm_beta"
    SSM_BETA_ALPHA = "ssm_ba"
    SSM_BETA_THEN_ALPHA = "ssm_beta_alpha"
    SSM_A = "ssm_a"
    SSM_SKIP = "ssm_d"
    SSM_NORM = "ssm_norm"
    SSM_OUT = "ssm_out"
    CONV_IN = "shortconv.in_proj"
    CONV = "shortconv.conv"
    CONV_OUT = "shortconv.out_proj"
    FFN_NORM = "ffn_norm"
    BARE_FFN_NORM = "bare_ffn_norm"  # `ffn_norm`, without a suffix
    FFN_GATE = "ffn_gate"
    FFN_UP = "ffn_up"
    FFN_DOWN = "ffn_down"
    FFN_POST_NORM = "post_ffw_norm"
    FFN_POST_CONV = "ffn_post_conv"
    FFN_DEPTH_QUERY = "ffn_res_query"
    DENSE_POST_NORM = "post_ffw_norm_1"
    ROUTER = "ffn_gate_inp"
    ROUTER_SCALE = "ffn_gate_inp.scale"
    ROUTER_CORRECTION = "exp_probs_b.bias"
    BARE_ROUTER_CORRECTION = "exp_probs_b"
    EXPERTS_BY_TOKEN = "ffn_gate_tid2eid"
    EXPERT_NORM = "pre_ffw_norm_2"
    EXPERT_GATE = "ffn_gate_exps"
    EXPERT_UP = "ffn_up_exps"
    EXPERT_GATE_UP = "ffn_gate_up_exps"
    EXPERT_DOWN = "ffn_down_exps"
    EXPERT_SCALE = "ffn_down_exps.scale"
    EXPERT_POST_NORM = "post_ffw_norm_2"
    EXPERT_LATENT_DOWN = "ffn_latent_down"
    EXPERT_LATENT_UP = "ffn_latent_up"
    SHARED_SWITCH = "ffn_gate_inp_shexp"
    SHARED_GATE = "ffn_gate_shexp"
    SHARED_UP = "ffn_up_shexp"
    SHARED_DOWN = "ffn_down_shexp"
    LAYER_INPUT_GATE = "inp_gate"
    LAYER_INPUT_OUT = "proj"
    LAYER_INPUT_NORM = "post_norm"
    LAYER_NORM = "layer_output_norm"
    LAYER_SCALE = "layer_output_scale"
    ALTUP_ROUTER = "altup_router"
    ALTUP_ROUTER_NORM = "altup_router_norm"
    ALTUP_PREDICTION = "altup_predict_coef"
    ALTUP_CORRECTION = "altup_correct_coef"
    ALTUP_SCALE = "altup_correct_scale"
    LAUREL_DOWN = "laurel_l"
    LAUREL_UP = "laurel_r"
    LAUREL_NORM = "laurel_post_norm"
    HC_ATTN_NORM = "hc_attn_norm"
    HC_ATTN_DOWN = "hc_attn_down"
    HC_ATTN_UP = "hc_attn_up"
    HC_ATTN_INJECT = "hc_attn_inject"
    HC_ATTN_DOWN_INJECT = "hc_attn_down_inject"
    HC_ATTN_FN = "hc_attn_fn"
    HC_ATTN_BASE = "hc_attn_base"
    HC_ATTN_SCALE = "hc_attn_scale"
    HC_FFN_NORM = "hc_ffn_norm"
    HC_FFN_DOWN = "hc_ffn_down"
    HC_FFN_UP = "hc_ffn_up"
    HC_FFN_INJECT = "hc_ffn_inject"
    HC_FFN_DOWN_INJECT = "hc_ffn_down_inject"
    HC_FFN_FN = "hc_ffn_fn"
    HC_FFN_BASE = "hc_ffn_base"
    HC_FFN_SCALE = "hc_ffn_scale"
    NGRAM_KEY = "ple_key"
    NGRAM_VALUE = "ple_value"
    NGRAM_NORM_KEY = "ple_norm_key"
    NGRAM_NORM_QUERY = "ple_norm_query"
    NGRAM_NORM_CONV = "ple_norm_conv"
    NGRAM_CONV1D = "ple_conv1d"
    ENGRAM_KV = "engram_kv"
    ENGRAM_GATE = "engram_gate"
    LOOP_QUERY = "loop_msg_query"
    LOOP_Q_DOWN = "loop_q_ctrl_down"
    LOOP_Q_GAIN = "loop_q_ctrl_gain"
    LOOP_Q_FORGET = "loop_q_ctrl_forget"
    LOOP_K_DOWN = "loop_k_ctrl_down"
    LOOP_K_GAIN = "loop_k_ctrl_gain"
    LOOP_K_FORGET = "loop_k_ctrl_forget"
    LOOP_V_DOWN = "loop_v_ctrl_down"
    LOOP_V_GAIN = "loop_v_ctrl_gain"
    LOOP_V_FORGET = "loop_v_ctrl_forget"
    LOOP_FFN_DOWN = "loop_ffn_ctrl_down"
    LOOP_FFN_GAIN = "loop_ffn_ctrl_gain"
    LOOP_FFN_FORGET = "loop_ffn_ctrl_forget"
    MTP_PROJECTION = "nextn.eh_proj"
    MTP_TOKEN_NORM = "nextn.enorm"
    MTP_STATE_NORM = "nextn.hnorm"
    MTP_HC_NORM = "nextn.hc_head_norm"
    MTP_HC_DOWN = "nextn.hc_head_down"
    MTP_HC_UP = "nextn.hc_head_up"
    MTP_EMBEDDING = "nextn.embed_tokens"
    MTP_HEAD_NORM = "nextn.shared_head_norm"
    MTP_HEAD = "nextn.shared_head_head"

    @property
    def in_layer(self) -> bool:
        return self not in _OUTSIDE

    def tensor(self, layer: int | None = None, suffix: str = "weight") -> str:
        whole = self.endswith((".bias", ".scale")) or self in (
            Role.SSM_A,
            Role.SSM_SKIP,
            Role.BARE_ROUTER_CORRECTION,
            Role.BARE_FFN_NORM,
        )
        stem = self.removeprefix("bare_")
        name = stem if whole and suffix == "weight" else f"{stem}.{suffix}"
        return f"blk.{layer}.{name}" if layer is not None and self.in_layer else name


_OUTSIDE = frozenset(takewhile(lambda role: role != Role.ATTN_NORM, Role))
# The matrices that meet a text's pooled state. No calibration reaches them.
AFTER_POOLING = frozenset(
    role.tensor() for role in (Role.POOLED_UP, Role.POOLED_DOWN, Role.RANK_DENSE, Role.RANK_OUTPUT)
)


def layer_of(name: str) -> int | None:
    match = re.match(r"blk\.(\d{1,9})\.", name)
    return int(match[1]) if match else None


def model_order(name: str) -> tuple[int, str]:
    """A sort key: tensors outside the layers first, then layer by layer."""
    layer = layer_of(name)
    return (-1 if layer is None else layer, name)


_UNQUANTIZED = re.compile(
    r"_norm\.weight|ffn_gate_inp\.weight|^position_embd\.|^token_types\.|ssm_conv1d|shortconv\.conv\.|attn_rel_b\."
    r"|altup|laurel|per_layer_model_proj|time_mix_(first|[wav][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|\.position_embd\.|\.patch_embd|\.patch_merger|ffn_gate_tid2eid\.weight|engram_gate\.weight"
)


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor may be quantized.

    llama.cpp reads vectors, routers and some small tables as plain floats.
    """
    is_matrix = any(size > 1 for size in shape[:-1])
    return is_matrix and name.endswith("weight") and not _UNQUANTIZED.search(name)


def is_idle(name: str) -> bool:
    """Whether llama.cpp loads a tensor that leaves a text's results as they are: a scale for FP8 activations
    or an FP8 cache, or a router's bias for image tokens."""
    return name.endswith((".input_scale", ".attn_k.k_scale", ".attn_v.v_scale", ".exp_probs_b_vl.bias"))


def is_unmeasurable(name: str) -> bool:
    """Whether no gradient tells the cost of a tensor's error: it chooses among keys, or is in no matmul."""
    return bool(re.search(r"\.indexer[._]|compressor_ape|ple_conv1d", name))
