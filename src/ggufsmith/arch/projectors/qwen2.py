"""The towers of Qwen2-VL and Qwen2.5-VL. Wang et al., arXiv 2409.12191, and Bai et al., arXiv 2502.13923."""

from dataclasses import replace
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.layouts import piece
from ggufsmith.arch.projectors.common import CLIP, frame_kernels, in_blocks, unswapped
from ggufsmith.arch.projectors.sizing import WithinArea
from ggufsmith.arch.projectors.steps import Blocks, Dense, Gelu, GridRope, Merge, Patches, TowerNorm
from ggufsmith.arch.projectors.tower import Framing, Tower
from ggufsmith.arch.projectors.windows import Windows
from ggufsmith.arch.transforms import SelectRows, Source

_MERGER = Merge(), Dense("mm.0", "same", bias=True), Gelu(), Dense("mm.2", bias=True)
_TENSORS = {
    **frame_kernels("visual.patch_embed.proj"),
    **in_blocks("v", ln1="norm1", ln2="norm2", attn_out="attn.proj"),
    **{f"v.blk.{{}}.attn_{x}": SelectRows(Source("attn.qkv"), piece(i, 3)) for i, x in enumerate("qkv")},
    "v.post_ln": Source("visual.merger.ln_q"),
    "mm.0": Source("visual.merger.mlp.0"),
    "mm.2": Source("visual.merger.mlp.2"),
}
_DEFAULTS = {"depth": 32, "num_heads": 16, "patch_size": 14}
_SPELLINGS = {"num_hidden_layers": "depth", "num_attention_heads": "num_heads"}


def _constants(config: Config) -> dict[str, Any]:
    """llama.cpp requires an image size, which this tower does not use."""
    return unswapped(config) | {"image_size": 560, "layer_norm_eps": 1e-6, "merge": 2}


def _qwen2(config: Config) -> dict[str, Any]:
    inner = {"intermediate_size": int(config.count("hidden_size") * config.real("mlp_ratio"))}
    return inner | _constants(config.plus(inner))


QWEN2_VL = Tower(
    "qwen2vl_merger",
    ("qwen2_vl",),
    (
        Patches(frames=2),
        Blocks(classic=True, rope=GridRope("half"), inner_key="mlp_length"),
        TowerNorm("v.post_ln", centered=True),
        *_MERGER,
    ),
    _TENSORS | in_blocks("v", ffn_up="mlp.fc1", ffn_down="mlp.fc2"),
    ("visual",),
    layer="visual.blocks.{}.",
    merge_key="spatial_merge_size",
    usual_merge=2,
    sizing=WithinArea(least_tokens=8),
    framing=Framing("<|image_pad|>"),
    normal=CLIP,
    reads_outer_keys=False,
    defaults={**_DEFAULTS, "embed_dim": 1280, "mlp_ratio": 4, "hidden_act": "quick_gelu"},
    spellings={**_SPELLINGS, "hidden_size": "embed_dim"},
    fixed={"spatial_merge_size": 2, "temporal_patch_size": 2},
    derive=_qwen2,
)

QWEN2_5_VL = replace(
    QWEN2_VL,
    kind="qwen2.5vl_merger",
    model_types=("qwen2_5_vl",),
    steps=(
        Patches(frames=2),
        Blocks(biased=True, rope=GridRope("half"), windows=Windows()),
        TowerNorm("v.post_ln"),
        *_MERGER,
    ),
    tensors=_TENSORS | in_blocks("v", **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}),
    defaults={
        **_DEFAULTS,
        "hidden_size": 3584,
        "intermediate_size": 3420,
        "hidden_act": "silu",
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
    spellings=_SPELLINGS,
    derive=_constants,
)

TOWERS = QWEN2_VL, QWEN2_5_VL
