"""Changes for `rewrite` that give a GGUF the layouts of other converters. They share no code with ours."""

import re
from functools import reduce

import numpy as np

from ggufsmith.formats.source import constant_tensor
from ggufsmith.kernels.codec import decode

# What the newest converter joins by default, and what it joins on request.
DEFAULT_JOINS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}
QKV_JOIN = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
EXPERT_JOIN = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}

ROTATABLE = (
    r"output\.weight|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ssm_out"
    r"|ffn_(gate|up|gate_up|down)(_exps|_shexp)?)\.weight"
)


def values(tensor):
    return decode(tensor.read_all(), tensor.type).reshape(tensor.shape)


def joined(joins=DEFAULT_JOINS):
    def change(metadata, tensors):
        for layer in range(metadata[f"{metadata.architecture}.block_count"].data):
            for whole, parts in joins.items():
                for suffix, axis in (("weight", -2), ("bias", -1)):
                    names = [f"blk.{layer}.{part}.{suffix}" for part in parts]
                    if all(name in tensors for name in names):
                        rows = np.concatenate([values(tensors.pop(name)) for name in names], axis)
                        tensors[f"blk.{layer}.{whole}.{suffix}"] = constant_tensor(rows)

    return change


def rotated(pattern=ROTATABLE, *, signs=True, embedding=False, grouped=False, block_size=32):
    """Stores the matrices that match as W D H, with the prism.hadamard keys that say so."""
    sylvester = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (block_size.bit_length() - 1))

    def change(metadata, tensors):
        names = [name for name in tensors if re.fullmatch(pattern, name)]
        tables = ["token_embd.weight"] * embedding
        random = np.random.default_rng(0)
        widths = sorted({tensors[name].columns for name in names + tables})
        by_width = {width: random.choice([1, -1] if signs else [1], width) for width in widths}
        for name in names + tables:
            weight = values(tensors[name])
            if grouped and "ssm_out" in name:
                groups = metadata[f"{metadata.architecture}.ssm.group_count"].data
                size = metadata[f"{metadata.architecture}.ssm.state_size"].data
                weight = weight.reshape(len(weight), -1, groups, size).swapaxes(1, 2).reshape(weight.shape)
            blocks = (weight * by_width[weight.shape[-1]]).reshape(-1, block_size)
            tensors[name] = constant_tensor((blocks @ sylvester / block_size**0.5).reshape(weight.shape))
        is_tied = embedding and "output.weight" not in tensors
        keys = {
            "version": 2 if is_tied else 1,
            "block_size": block_size,
            "transform": "normalized-sylvester-walsh-hadamard",
            "axis": "input-last-dimension",
            "sign_mode": "explicit" if signs else "identity",
            "weight_names": names,
        }
        if signs:
            keys["sign_widths"] = widths
            keys["sign_values"] = np.concatenate([*by_width.values()]).tolist()
        if embedding:
            keys["inverse_weight_names"] = tables
        if is_tied:
            keys["tied_output"] = True
        if grouped:
            keys["gdn_v_grouped"] = True
        for key, value in keys.items():
            metadata.put(f"prism.hadamard.{key}", value)

    return change


def _keep_layers(metadata, tensors, *, drafting):
    count = metadata[f"{metadata.architecture}.block_count"].data
    first = count - metadata[f"{metadata.architecture}.nextn_predict_layers"].data
    for name in [name for name in tensors if name.startswith("blk.")]:
        if (int(name.split(".")[1]) >= first) != drafting:
            del tensors[name]


def only_mtp(metadata, tensors):
    """Keeps only the MTP layers, as the converter's --mtp does."""
    _keep_layers(metadata, tensors, drafting=True)
    for name in [name for name in tensors if name.startswith(("per_layer_token_embd", "output_hc_"))]:
        del tensors[name]
    for key in [key for key in metadata if re.search(r"\.ple\.|per_layer_input", key)]:
        del metadata[key]


def only_trunk(metadata, tensors):
    """The keys still count the MTP layers."""
    _keep_layers(metadata, tensors, drafting=False)
