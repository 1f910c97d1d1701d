"""The towers of LFM2-VL, which is SigLIP 2 at an image's own size, and of LFM3-VL, which has convolutions."""

import math
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.projectors.common import CLIP, HALF, by_pixel, frame_kernels, in_blocks, siglip
from ggufsmith.arch.projectors.sizing import TilesIfLarge, WithinArea
from ggufsmith.arch.projectors.steps import (
    Blocks,
    Dense,
    Gelu,
    GridRope,
    Merge,
    Patches,
    Positions,
    TowerNorm,
    convolution_flag,
)
from ggufsmith.arch.projectors.tower import Framing, Tower
from ggufsmith.arch.transforms import Filled, Rule, Source, Where

_NORM = Source("multi_modal_projector.layer_norm")


def _linear(name: str, number: int) -> dict[str, Rule]:
    """The rules for a matrix of the projection. llama.cpp requires its bias, so zeros stand in for none."""
    source = Source(f"multi_modal_projector.linear_{number}")
    bias = Where(Filled(lambda config: 0), "projector_bias", lambda zeros: source)
    return {name: source, f"{name}.bias": bias}


LFM2_VL = Tower(
    "lfm2",
    ("lfm2_vl",),
    (
        Patches(bias=True),
        Positions(filter="antialiased"),
        Blocks(classic=True),
        TowerNorm("v.post_ln", centered=True),
        Merge(),
        TowerNorm("mm.input_norm", centered=True, epsilon=1e-5, wanted="projector_use_layernorm"),
        Dense("mm.1", "own", bias=True),
        Gelu(),
        Dense("mm.2", bias=True),
    ),
    {
        **siglip("vision_tower"),
        "v.patch_embd": by_pixel("vision_tower.embeddings.patch_embedding"),
        "mm.input_norm": _NORM,
        **_linear("mm.1", 1),
        **_linear("mm.2", 2),
    },
    ("vision_tower", "multi_modal_projector"),
    layer="vision_tower.encoder.layers.{}.",
    dropped=r"vision_tower\.head\.",
    sizing=TilesIfLarge("BILINEAR", 64, 256, filters=("BILINEAR", "BICUBIC", "LANCZOS"), width_first=True),
    framing=Framing("<image>", "<|image_start|>", "<|image_end|>"),
    normal=HALF,
    defaults={
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "patch_size": 16,
        "num_patches": 256,
        "layer_norm_eps": 1e-6,
        "downsample_factor": 2,
        "projector_hidden_size": 2560,
        "projector_bias": True,
        "projector_use_layernorm": True,
    },
    spellings={"merge": "downsample_factor", "projection_hidden_dim": "projector_hidden_size"},
    fixed={"projector_hidden_act": "gelu"},
    derive=lambda config: {
        "image_size": math.isqrt(config.count("num_patches")) * config.count("patch_size")
    },
)


def _lfm3(config: Config) -> dict[str, Any]:
    """llama.cpp requires an image size, which this tower does not use."""
    usual = ["conv" if layer < 2 or layer % 2 else "full_attention" for layer in range(config.layers)]
    types = config.layer_types("conv", "full_attention") if config.has("layer_types") else usual
    convolved = {convolution_flag(layer): type == "conv" for layer, type in enumerate(types)}
    return convolved | {"image_size": 512, "merge": 2, "hidden_act": "silu"}


LFM3_VL = Tower(
    "lfm3vl",
    ("lfm3_vl",),
    (
        Patches(frames=2),
        TowerNorm("v.embedding_norm"),
        Blocks(hybrid=True, rope=GridRope("half", 1e6)),
        TowerNorm("mm.input_norm", centered=True, epsilon=1e-6),
        Merge(),
        Dense("mm.0", "own", bias=True),
        Gelu(),
        Dense("mm.2", bias=True),
    ),
    {
        **frame_kernels("vision_tower.patchifier", matrix=True),
        "v.embedding_norm": Source("vision_tower.embedding_norm"),
        **in_blocks("v", ln1="operator_norm", ln2="ffn_norm"),
        **in_blocks("v", **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")}),
        **in_blocks("v", attn_q_norm="self_attn.q_layernorm", attn_k_norm="self_attn.k_layernorm"),
        **in_blocks("v", conv2d_in_proj="conv.in_proj", conv2d_out_proj="conv.out_proj"),
        **in_blocks("v", conv2d_spatial="conv.spatial_conv"),
        **in_blocks("v", ffn_gate="feed_forward.w1", ffn_up="feed_forward.w3", ffn_down="feed_forward.w2"),
        "mm.input_norm": _NORM,
        **_linear("mm.0", 1),
        **_linear("mm.2", 2),
    },
    ("vision_tower", "multi_modal_projector"),
    layer="vision_tower.layers.{}.",
    merge_key="spatial_merge_size",
    sizing=WithinArea(filters=("BICUBIC", "BILINEAR")),
    framing=Framing("<|image_pad|>"),
    normal=CLIP,
    defaults={
        "hidden_size": 1024,
        "intermediate_size": 2560,
        "num_hidden_layers": 14,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "patch_size": 16,
        "norm_eps": 1e-5,
        "projector_hidden_size": 4096,
        "projector_bias": True,
    },
    spellings={"layer_norm_eps": "norm_eps", "projection_hidden_dim": "projector_hidden_size"},
    fixed={
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "conv_kernel_size": 3,
        "projector_hidden_act": "gelu",
    },
    derive=_lfm3,
)

TOWERS = LFM2_VL, LFM3_VL
