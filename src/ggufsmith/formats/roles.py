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
    # All from here on are in a layer.
    ATTN_NORM = "attn_norm"
    ATTN_NORM_2 = "attn_norm_2"
    ATTN_Q = "attn_q"
    ATTN_K = "attn_k"
    ATTN_V = "attn_v"
    ATTN_QKV = "attn_qkv"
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
    SSM_IN = "ssm_in"
    SSM_CONV = "ssm_conv1d"
    SSM_X = "ssm_x"
    SSM_STEP = "ssm_dt"
    SSM_STEP_BIAS = "ssm_dt.bias"
    SSM_ALPHA = "ssm_alpha"
    SSM_BETA = "ssm_beta"
    SSM_BETA_ALPHA = "ssm_ba"
    SSM_RATES = "ssm_a"
    SSM_SKIP = "ssm_d"
    SSM_NORM = "ssm_norm"
    SSM_OUT = "ssm_out"
    CONV_IN = "shortconv.in_proj"
    CONV = "shortconv.conv"
    CONV_OUT = "shortconv.out_proj"
    FFN_NORM = "ffn_norm"
    FFN_GATE = "ffn_gate"
    FFN_UP = "ffn_up"
    FFN_DOWN = "ffn_down"
    FFN_POST_NORM = "post_ffw_norm"
    DENSE_POST_NORM = "post_ffw_norm_1"
    ROUTER = "ffn_gate_inp"
    ROUTER_GAIN = "ffn_gate_inp.scale"
    ROUTER_CORRECTION = "exp_probs_b.bias"
    BARE_ROUTER_CORRECTION = "exp_probs_b"
    EXPERT_NORM = "pre_ffw_norm_2"
    EXPERT_GATE = "ffn_gate_exps"
    EXPERT_UP = "ffn_up_exps"
    EXPERT_GATE_UP = "ffn_gate_up_exps"
    EXPERT_DOWN = "ffn_down_exps"
    EXPERT_GAIN = "ffn_down_exps.scale"
    EXPERT_POST_NORM = "post_ffw_norm_2"
    EXPERT_NARROWING = "ffn_latent_down"
    EXPERT_WIDENING = "ffn_latent_up"
    SHARED_SWITCH = "ffn_gate_inp_shexp"
    SHARED_GATE = "ffn_gate_shexp"
    SHARED_UP = "ffn_up_shexp"
    SHARED_DOWN = "ffn_down_shexp"
    LAYER_INPUT_GATE = "inp_gate"
    LAYER_INPUT_OUT = "proj"
    LAYER_INPUT_NORM = "post_norm"
    LAYER_NORM = "layer_output_norm"
    LAYER_GAIN = "layer_output_scale"
    MTP_PROJECTION = "nextn.eh_proj"
    MTP_TOKEN_NORM = "nextn.enorm"
    MTP_STATE_NORM = "nextn.hnorm"
    MTP_EMBEDDING = "nextn.embed_tokens"
    MTP_HEAD_NORM = "nextn.shared_head_norm"
    MTP_HEAD = "nextn.shared_head_head"

    @property
    def in_layer(self) -> bool:
        return self not in _OUTSIDE

    def tensor(self, layer: int | None = None, suffix: str = "weight") -> str:
        whole = self.endswith((".bias", ".scale")) or self in (
            Role.SSM_RATES,
            Role.SSM_SKIP,
            Role.BARE_ROUTER_CORRECTION,
        )
        name = str(self) if whole and suffix == "weight" else f"{self}.{suffix}"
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
    r"|\.position_embd\.|\.patch_embd|\.patch_merger"
)


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    """False for vectors, routers and the small tables that llama.cpp reads as plain floats."""
    is_matrix = any(size > 1 for size in shape[:-1])
    return is_matrix and name.endswith("weight") and not _UNQUANTIZED.search(name)
