"""Checkpoints of families that transformers lacks: a known model's weights, in the other family's layout."""

import re
from dataclasses import dataclass, field

import torch

from support.models import MHA, MODELS, TIED, YARN

SIZES = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
LLAMA = SIZES | {"num_attention_heads": 4, "rms_norm_eps": 1e-6, "max_position_embeddings": 1024}
GPT = {"vocab_size": 1024, "n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 1024}
THIN = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "initializer_range": 0.04}
QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
GPT_NAMES = {
    "model.layers": "transformer.h",
    "model.embed_tokens": "transformer.wte",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn.o_proj": "attn.c_proj",
    "down_proj": "c_proj",
}


@dataclass(frozen=True)
class Older:
    """A family that transformers has no class for, made from a donor's weights.

    `fused` gives each new module's parts, and into how many groups their rows are interleaved. With
    `computes_alike`, transformers can evaluate the model as the donor.
    """

    donor: tuple
    config: dict
    names: dict = field(default_factory=dict)
    fused: dict = field(default_factory=dict)
    change: object = lambda tensors: None
    computes_alike: bool = True
    dropped: str = "[qk]_norm"  # a pattern of the donor's tensors
    added: str = "(?!)"  # a pattern of the GGUF's tensors that are not the donor's

    def rearranged(self, tensors):
        for module, (parts, groups) in self.fused.items():
            for first in [name for name in tensors if parts[0] in name]:
                pieces = [
                    tensors.pop(first.replace(parts[0], part)).unflatten(0, (groups, -1)) for part in parts
                ]
                tensors[first.replace(parts[0], module)] = torch.cat(pieces, 1).flatten(0, 1)
        tensors = {name: x for name, x in tensors.items() if not re.search(self.dropped, name)}
        self.change(tensors)
        pattern = re.compile("|".join(map(re.escape, self.names)) or "(?!)")
        return {pattern.sub(lambda match: self.names[match[0]], name): x for name, x in tensors.items()}


def _plamo(tensors):
    """The tensors in PLaMo's layout: query head h reads KV head h mod 2, and one norm serves both blocks."""
    for name in list(tensors):
        if "q_proj" in name or "o_proj" in name:
            axis = int("o_proj" in name)
            heads = tensors[name].chunk(8, axis)
            tensors[name] = torch.cat([heads[h % 2 * 4 + h // 2] for h in range(8)], axis)
        if "post_attention" in name:
            del tensors[name]


# The keys of DeepSeek-V4.1-Flash. Its layers are a window alone, a source of pairs, a reader of that, a
# source of single tokens that picks candidates, and an indexer that chooses among those.
_V41_RATIOS = [0, 2, 2, 1, 1]
_V41 = {
    **{"model_type": "deepseek_v41_text", "vocab_size": 1024, "hidden_size": 256, "num_hidden_layers": 5},
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128, "qk_rope_head_dim": 32},
    **{"q_lora_rank": 96, "o_groups": 2, "o_lora_rank": 64, "sliding_window": 32, "rms_norm_eps": 1e-20},
    **{"max_position_embeddings": 1024, "rope_theta": 10000, "compress_rope_theta": 160000},
    **{"rope_scaling": YARN, "compress_ratios": [*_V41_RATIOS, 0], "num_nextn_predict_layers": 1},
    **{"n_routed_experts": 4, "n_shared_experts": 1, "moe_intermediate_size": 64, "swiglu_limit": 1.5},
    **{"num_experts_per_tok": 2, "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc"},
    **{"norm_topk_prob": True, "routed_scaling_factor": 1.5},
    **{"kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 4]},
    **{"index_n_heads": 32, "index_head_dim": 64, "index_topk": 512},
    **{"candidate_source_layer_id": 3, "candidate_topk_blocks": 2048, "candidate_block_size": 8},
    **{"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6},
    **{"engram_layer_ids": [1, 3], "engram_max_ngram_size": 3, "engram_n_heads": 2, "engram_head_dim": 64},
    **{"engram_vocab_size": 100, "engram_num_embeddings": [420, 508], "engram_pad_token_id": 2},
    "engram_compressed_vocab_size": 821,
}


def _deepseek41(tensors):
    """Adds what V4.1 has in place of V4's compressors, and Engram."""
    shapes = {}
    for layer in _V41["kv_source_layer_ids"]:
        matrices = {f"compressor.{x}": (128, 256) for x in ("wkv", "wgate")[: _V41_RATIOS[layer]]}
        matrices |= {"compressor.norm": (128,), "indexer.wk": (64, 128), "indexer.k_norm": (64,)}
        shapes |= {f"{layer}.attn.{name}.weight": shape for name, shape in matrices.items()}
    for layer in _V41["index_source_layer_ids"]:
        shapes[f"{layer}.attn.indexer.wq_b.weight"] = 32 * 64, 96
        shapes[f"{layer}.attn.indexer.weights_proj.weight"] = 32, 256
    for layer, rows in zip(_V41["engram_layer_ids"], _V41["engram_num_embeddings"], strict=True):
        shapes |= {f"{layer}.engram.embed.weight": (rows, 64), f"{layer}.engram.wkv.weight": (5 * 256, 256)}
        shapes |= {f"{layer}.engram.{x}_weight": (4, 256) for x in "qk"}
    for layer in range(1, 5):  # with five layers of close choices, some would flip in half precision
        tensors[f"model.layers.{layer}.ffn.gate.bias"] += 3 * torch.arange(4).roll(layer)
    generator = torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        scales = name.endswith(("_weight", "norm.weight"))
        tensors[f"model.layers.{name}"] = (
            1 + 0.2 * noise if scales else noise * (0.3 if "embed" in name else 0.06)
        )


def _baichuan(layers):
    sizes = THIN | {"num_hidden_layers": layers}
    return Older(
        ("llama", "tokenizer.model", MHA | sizes),
        LLAMA | sizes | {"model_type": "baichuan"},
        fused={"self_attn.W_pack": (QKV, 1)},
        computes_alike=layers == 32,
    )


OLDER = {
    "qwen": Older(
        ("qwen2", "tiktoken", {"num_key_value_heads": 4}),
        {
            **SIZES,
            "model_type": "qwen",
            "num_attention_heads": 4,
            "intermediate_size": 1024,
            "kv_channels": 64,
            "seq_length": 1024,
            "layer_norm_epsilon": 1e-6,
            "rotary_emb_base": 10000,
            "rotary_pct": 1.0,
        },
        GPT_NAMES | {"model.norm": "transformer.ln_f", "up_proj": "w1", "gate_proj": "w2"},
        {"attn.c_attn": (QKV, 1)},
    ),
    "baichuan": _baichuan(32),
    "baichuan-13b": _baichuan(40),
    "internlm2": Older(
        ("llama", "tokenizer.model", {}),
        {
            **LLAMA,
            "model_type": "internlm2",
            "num_key_value_heads": 2,
            "rope_scaling": {"type": "dynamic", "factor": 2.0},
        },
        {
            "embed_tokens": "tok_embeddings",
            "lm_head": "output",
            "self_attn.o_proj": "attention.wo",
            "input_layernorm": "attention_norm",
            "post_attention_layernorm": "ffn_norm",
            "mlp.gate_proj": "feed_forward.w1",
            "mlp.up_proj": "feed_forward.w3",
            "mlp.down_proj": "feed_forward.w2",
        },
        {"attention.wqkv": (QKV, 2)},
    ),
    "minicpm": Older(
        (
            "granite",
            "tokenizer.model",
            {
                **TIED,
                "embedding_multiplier": 3.0,
                "residual_multiplier": 1.4 / 2**0.5,
                "attention_multiplier": 0.125,
                "logits_scaling": 2.0,
            },
        ),
        {
            **LLAMA,
            "architectures": ["MiniCPMForCausalLM"],
            "num_key_value_heads": 2,
            "scale_emb": 3,
            "scale_depth": 1.4,
            "dim_model_base": 128,
        },
    ),
    "orion": Older(
        ("stablelm", "tokenizer.model", {"partial_rotary_factor": 1.0}),
        LLAMA | {"model_type": "orion", "num_key_value_heads": 2, "rms_norm_eps": 1e-5},
    ),
    "plamo": Older(
        ("qwen3", "tokenizer.model", {"num_attention_heads": 8, "head_dim": 32}),
        {
            **LLAMA,
            "model_type": "plamo",
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
            "n_shared_head": 4,
        },
        {"model.layers": "model.layers.layers", "input_layernorm": "norm"},
        change=_plamo,
        computes_alike=False,
    ),
    "deepseek41": Older(
        (
            *MODELS["deepseek4"][:2],
            MODELS["deepseek4"][2]
            | {"num_hidden_layers": 5, "compress_ratios": [4, 0, 0, 0, 0], "num_hash_layers": 0},
        ),
        {"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"], "text_config": _V41},
        change=_deepseek41,
        computes_alike=False,
        dropped="compressor|indexer|hc_head",
        added="compressor|indexer|engram|per_layer|exp_probs_b",
    ),
    "codeshell": Older(
        ("starcoder2", "smollm", {}),
        {
            **GPT,
            "model_type": "codeshell",
            "n_inner": 512,
            "group_query_attention": True,
            "num_query_groups": 2,
        },
        GPT_NAMES | {"model.norm": "transformer.ln_f"},
        {"attn.c_attn": (QKV, 1)},
    ),
    "refact": Older(
        ("qwen3", "smollm", {"num_key_value_heads": 1, "head_dim": 64, "intermediate_size": 768}),
        GPT | {"model_type": "gpt_refact"},
        GPT_NAMES | {"model.norm": "ln_f", "self_attn.q_proj": "attn.q"},
        {"attn.kv": (QKV[1:], 1), "gate_up_proj": (("gate_proj", "up_proj"), 1)},
        computes_alike=False,
    ),
}
