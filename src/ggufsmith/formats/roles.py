"""What a tensor is for, as its GGUF name tells."""

import re
from enum import StrEnum


class Role(StrEnum):
    EMBEDDING = "token_embd"
    OUTPUT_NORM = "output_norm"
    OUTPUT = "output"
    ROPE_DIVISORS = "rope_freqs"
    ATTN_NORM = "attn_norm"
    ATTN_Q = "attn_q"
    ATTN_K = "attn_k"
    ATTN_V = "attn_v"
    ATTN_OUTPUT = "attn_output"
    FFN_NORM = "ffn_norm"
    FFN_GATE = "ffn_gate"
    FFN_UP = "ffn_up"
    FFN_DOWN = "ffn_down"
    ROUTER = "ffn_gate_inp"
    EXPERT_GATE = "ffn_gate_exps"
    EXPERT_UP = "ffn_up_exps"
    EXPERT_DOWN = "ffn_down_exps"

    def tensor(self, layer: int | None = None, suffix: str = "weight") -> str:
        return f"{self}.{suffix}" if layer is None else f"blk.{layer}.{self}.{suffix}"


def layer_of(name: str) -> int | None:
    match = re.match(r"blk\.(\d+)\.", name)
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
