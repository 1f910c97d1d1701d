"""Kimi K2.5's tower, MoonViT. Kimi Team, arXiv 2504.07491."""

from typing import Any

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.projectors.common import HALF, in_blocks
from ggufsmith.arch.projectors.sizing import WithinPatches
from ggufsmith.arch.projectors.steps import (
    Blocks,
    Dense,
    Gelu,
    GridRope,
    Merge,
    Patches,
    Positions,
    TowerNorm,
)
from ggufsmith.arch.projectors.tower import Framing, Tower
from ggufsmith.arch.transforms import FirstOf, SelectRows, Source
from ggufsmith.arch.views import Order
from ggufsmith.formats.original import Difference

_FRAMING = Difference(
    "chat_template", "llama.cpp puts no image<|media_content|> before an image's tokens.", tolerated=True
)


def _by_axis(config: Config, rows: int) -> tuple[int, Order]:
    """The rows of a fused QKV matrix, with a head's RoPE pairs for the column before those for the row.

    In the checkpoint, the pairs of the two axes alternate.
    """
    q, k, v = np.arange(rows).reshape(3, config.heads, -1, 2, 2)  # [heads, frequencies, axes, pair]
    return rows, np.concatenate([q.swapaxes(1, 2), k.swapaxes(1, 2), v], axis=None)


def _sizes(config: Config) -> dict[str, Any]:
    side = config.count("pos_emb_height")
    config.one_of("pos_emb_width", side)
    return {"image_size": side * config.count("patch_size"), "merge": 2, "layer_norm_eps": 1e-5}


KIMI_K25 = Tower(
    "kimik25",
    ("kimi_k25",),
    (
        Patches(bias=True),
        Positions(filter="bicubic", flat=False),
        Blocks(classic=True, fused=True, rope=GridRope("interleaved", columns_first=True)),
        TowerNorm("v.post_ln", centered=True),
        TowerNorm("mm.input_norm", centered=True),
        Merge(),
        Dense("mm.1", "same", bias=True),
        Gelu(),
        Dense("mm.2", bias=True),
    ),
    {
        "v.patch_embd": FirstOf(
            Source("vision_tower.patch_embed.proj"), Source("vision_tower.encoder.patch_embed.proj")
        ),
        "v.position_embd": Source("vision_tower.patch_embed.pos_emb"),
        **in_blocks("v", ln1="norm0", ln2="norm1", attn_out="wo", ffn_up="mlp.fc0", ffn_down="mlp.fc1"),
        "v.blk.{}.attn_qkv": SelectRows(Source("wqkv"), _by_axis),
        "v.post_ln": Source("vision_tower.encoder.final_layernorm"),
        "mm.input_norm": Source("mm_projector.pre_norm"),
        "mm.1": Source("mm_projector.proj.0"),
        "mm.2": Source("mm_projector.proj.2"),
    },
    ("vision_tower", "mm_projector"),
    layer="vision_tower.encoder.blocks.{}.",
    sizing=WithinPatches(width_first=True),
    framing=Framing("<|media_pad|>"),
    normal=HALF,
    differences=(_FRAMING,),
    defaults={
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "patch_size": 14,
        "pos_emb_height": 64,
        "pos_emb_width": 64,
    },
    # The published config's names. transformers saves the plain ones.
    spellings={
        "hidden_size": "vt_hidden_size",
        "intermediate_size": "vt_intermediate_size",
        "num_hidden_layers": "vt_num_hidden_layers",
        "num_attention_heads": "vt_num_attention_heads",
        "pos_emb_height": "init_pos_emb_height",
        "pos_emb_width": "init_pos_emb_width",
    },
    fixed={
        "merge_kernel_size": [2, 2],
        "merge_type": "sd2_tpool",
        "pos_emb_type": "divided_fixed",
        "mm_projector_type": "patchmerger",
        "projector_hidden_act": "gelu",
        "projector_ln_eps": 1e-5,
        "projection_layer_norm_eps": 1e-5,
    },
    derive=_sizes,
)
