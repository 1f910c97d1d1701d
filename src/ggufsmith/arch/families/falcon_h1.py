"""Falcon-H1, in whose layers attention and Mamba-2 run side by side.

llama.cpp has no keys for its many multipliers, so each is folded into the nearest weights.
"""

from math import prod
from typing import Any

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.families.hybrid import mamba2_tensors, refuse_limited_dt
from ggufsmith.arch.families.llama import PLAIN
from ggufsmith.arch.layouts import sources
from ggufsmith.arch.parts.attention import Attention
from ggufsmith.arch.parts.feed_forward import FeedForward
from ggufsmith.arch.parts.recurrent import Mamba2
from ggufsmith.arch.parts.wiring import Sum, sequential
from ggufsmith.arch.transforms import Rule, Scaled, ScaledRows, Source
from ggufsmith.base.arrays import Floats
from ggufsmith.formats.roles import Role


def _multipliers(config: Config, key: str, count: int) -> list[float]:
    multipliers = config.numbers(key, [1.0] * count)
    if len(multipliers) != count or not all(multipliers):
        raise config.invalid(key, f"a list of {count} positive numbers")
    return multipliers


def _derived(config: Config) -> dict[str, Any]:
    refuse_limited_dt(config)
    if config.flag("mamba_rms_norm") and config.flag("mamba_norm_before_gate"):
        raise config.unsupported("mamba_norm_before_gate", "llama.cpp norms after the gate.")
    inner = config.count("mamba_d_ssm", config.count("mamba_expand") * config.count("hidden_size"))
    gate, down = _multipliers(config, "mlp_multipliers", 2)
    embedding = config.real("embedding_multiplier", 1.0)
    head = config.real("lm_head_multiplier", 1.0)
    is_tied = config.flag("tie_word_embeddings")
    return {
        "mamba_head_dim": inner // config.count("mamba_num_heads"),
        "gate_multiplier": gate,
        "down_multiplier": down,
        # A tied head is the scaled embedding, so the final norm makes up for that.
        "lm_head_multiplier": embedding if is_tied else head,
        "final_norm_multiplier": head / embedding if is_tied else 1.0,
    }


def _times(module: str, *names: str) -> Rule:
    def factor(config: Config) -> float:
        return prod(config.real(f"{name}_multiplier", 1.0) for name in names)

    return Scaled(Source(module), factor)


def _in_proj_factors(config: Config) -> Floats:
    """A factor for each row, which has those of z, x, B, C and dt in turn."""
    heads = config.count("mamba_num_heads")
    inner = heads * config.count("mamba_head_dim")
    state = config.count("n_groups") * config.count("ssm_state_size")
    factors = np.repeat(_multipliers(config, "ssm_multipliers", 5), [inner, inner, state, state, heads])
    return np.asarray(factors * config.real("ssm_in_multiplier", 1.0), np.float32)


FALCON_H1 = PLAIN.variant(
    "falcon-h1",
    "falcon_h1",
    "FalconH1ForCausalLM",
    defaults={
        **{"max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "num_key_value_heads": 8},
        **{"mamba_d_ssm": 1024, "mamba_expand": 2, "mamba_num_heads": 128, "n_groups": 1},
        **{"ssm_state_size": 256, "conv_kernel": 4, "use_conv_bias": True, "mamba_norm_before_gate": True},
    },
    spellings={
        "mamba_num_heads": "mamba_n_heads",
        "n_groups": "mamba_n_groups",
        "ssm_state_size": "mamba_d_state",
        "conv_kernel": "mamba_d_conv",
        "use_conv_bias": "mamba_conv_bias",
    },
    fixed={
        "attention_bias": False,
        "mamba_proj_bias": False,
        "projectors_bias": False,
        "use_conv_bias": True,
    },
    derive=_derived,
    wiring=sequential(ffn_norms=(Role.BARE_FFN_NORM, None)),
    mixer=Sum((Attention(any_head_dim=True), Mamba2(normed="mamba_rms_norm"))),
    ffn=FeedForward(bias="mlp_bias"),
    tensors={
        **mamba2_tensors("mamba"),
        **sources(BARE_FFN_NORM="pre_ff_layernorm", FFN_UP="feed_forward.up_proj"),
        Role.EMBEDDING: _times("embed_tokens", "embedding"),
        Role.OUTPUT_NORM: _times("final_layernorm", "final_norm"),
        Role.OUTPUT: _times("lm_head", "lm_head"),
        Role.ATTN_Q: _times("self_attn.q_proj", "attention_in"),
        Role.ATTN_K: _times("self_attn.k_proj", "attention_in", "key"),
        Role.ATTN_V: _times("self_attn.v_proj", "attention_in"),
        Role.ATTN_OUTPUT: _times("self_attn.o_proj", "attention_out"),
        Role.SSM_IN: ScaledRows(Source("mamba.in_proj"), _in_proj_factors),
        Role.SSM_OUT: _times("mamba.out_proj", "ssm_out"),
        Role.FFN_GATE: _times("feed_forward.gate_proj", "gate"),
        Role.FFN_DOWN: _times("feed_forward.down_proj", "down"),
    },
)

FAMILIES = (FALCON_H1,)
