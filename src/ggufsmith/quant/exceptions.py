"""Tensors to which no preset's rules apply, in architectures that we quantize without running them."""

import re

from ggufsmith.formats.blocks import Q8_0, BlockType

_INKLING = r"_(conv|clip|res_query)\.weight|attn_rel_bias\.weight|\.loop_"
# By architecture, or for any.
_UNQUANTIZED = {
    "": r"(engram_gate|conv2d_spatial|indexer\.[kq]_proj)\.weight|conv_dw|a\.conv1d\."
    r"|a\.gen\.wav\.quant\.|a\.rvq\.codebook|mm\.a\.code_embd|sam\.(pos_embd|neck\.|net_)|\.rel_pos",
    "glm5-next": r"hc_|indexer\.(attn_q_b|attn_k|proj)|indexer_compressor_(gate|ape)"
    r"|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"hc_|attn_pass_lora|depth_mem_|cont_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": "hc_",
    "zaya1": "ffn_router_",
}
_EIGHT_BITS = {"glm5-next": r"attn_q_[ab]|nextn\.eh_proj", "muse-spark": r"ffn_latent|attn_gate\.weight"}


def is_left_alone(architecture: str, name: str) -> bool:
    return any(re.search(_UNQUANTIZED.get(key, "(?!)"), name) for key in ("", architecture))


def least_type(architecture: str, name: str) -> BlockType | None:
    return Q8_0 if re.search(_EIGHT_BITS.get(architecture, "(?!)"), name) else None
