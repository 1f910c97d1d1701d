"""muse-glimmer's tower. Its text model norms the embeddings, as it does those of tokens."""

from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.layouts import paired
from ggufsmith.arch.projectors.common import HALF, in_blocks
from ggufsmith.arch.projectors.sizing import NearestShape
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
from ggufsmith.arch.projectors.windows import TableWindows
from ggufsmith.arch.transforms import Rearranged, Source
from ggufsmith.formats.original import Difference

# A still image is the same in both frames, so their kernels are summed.
_KERNEL = Rearranged(
    Source("vision_tower.patch_embedder.patch_embedding"),
    lambda out, colours, height, width: (out, 2 * colours * height * width),
    lambda x: x.reshape(len(x), 2, -1).sum(1),
)
_POSITIONS = Difference(
    "pos_emb_height",
    "Where llama.cpp enlarges the position table, it repeats the edges, which the original fades to zero.",
    tolerated=True,
)


def _sizes(config: Config) -> dict[str, Any]:
    side = config.count("pos_emb_height")
    config.one_of("pos_emb_width", side)
    return {"image_size": side * config.count("patch_size") * config.count("merge")}


MUSE_GLIMMER = Tower(
    "muse-glimmer",
    ("muse_glimmer",),
    (
        Patches(),
        Positions(filter="bilinear", swapped=True),
        TowerNorm("v.pre_ln", centered=True),
        Blocks(
            classic=True,
            always_gelu=True,
            rope=GridRope("interleaved", columns_first=True),
            windows=TableWindows(),
        ),
        TowerNorm("v.post_ln", centered=True),
        Merge(by_channel=True),
        Dense("mm.0", "own"),
        Gelu(),
        Dense("mm.1", "same"),
        Gelu(),
        Dense("mm.2"),
    ),
    {
        "v.patch_embd": _KERNEL,
        "v.position_embd": Source("vision_tower.patch_embedder.position_embedding_table"),
        "v.pre_ln": Source("vision_tower.ln_pre"),
        **in_blocks("v", ln1="norm1", ln2="norm2", ffn_up="mlp.fc1", ffn_down="mlp.fc2"),
        **in_blocks("v", attn_v="attn.v_proj", attn_out="attn.proj"),
        **{f"v.blk.{{}}.attn_{side}": paired(Source(f"attn.{side}_proj")) for side in "qk"},
        "v.post_ln": Source("vision_tower.ln_post"),
        "mm.0": Source("vision_adapter.fc1"),
        "mm.1": Source("vision_adapter.fc2"),
        "mm.2": Source("vision_projection"),
    },
    ("vision_tower", "vision_adapter", "vision_projection"),
    layer="vision_tower.layers.{}.",
    merge_key="spatial_merge_size",
    merged_size=True,
    sizing=NearestShape("LANCZOS", width_first=True),
    framing=Framing("<|patch|>", "<|image_start|>", "<|image_end|>"),
    normal=HALF,
    differences=(_POSITIONS,),
    exact={"zero_padded_positions": True},
    defaults={
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 50,
        "num_attention_heads": 16,
        "hidden_act": "gelu",
        "patch_size": 14,
        "pos_emb_height": 32,
        "pos_emb_width": 32,
        "merge_size": 2,
        "layer_norm_eps": 1e-5,
        "projector_hidden_size": 4096,
    },
    spellings={"merge": "merge_size", "projection_hidden_dim": "projector_hidden_size"},
    fixed={"patch_temporal": 2, "layer_norm_eps": 1e-5, "hidden_act": "gelu", "projector_hidden_act": "gelu"},
    derive=_sizes,
)
