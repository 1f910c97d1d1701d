"""The towers that see."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.layouts import paired, plus_one
from ggufsmith.arch.projectors.common import CLIP, HALF, by_pixel, frame_kernels, in_blocks, siglip, unswapped
from ggufsmith.arch.projectors.sizing import Padded, Sizing, Tiles, WithinArea, WithinEdge
from ggufsmith.arch.projectors.steps import (
    CLASS_TOKEN,
    Blocks,
    Dense,
    Gelu,
    GridRope,
    Merge,
    Patches,
    Pool,
    Positions,
    RowBreaks,
    Standardize,
    TowerNorm,
)
from ggufsmith.arch.projectors.tower import Framing, Tower
from ggufsmith.arch.transforms import Rearranged, Request, Reshaped, SelectColumns, SelectRows, Source
from ggufsmith.arch.views import Order
from ggufsmith.formats.source import LazyTensor

_SIGLIP = Patches(bias=True), Positions(), Blocks(classic=True), TowerNorm("v.post_ln", centered=True)
_SIGLIP_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
_SIGLIP_DEFAULTS |= {"num_attention_heads": 12, "patch_size": 16}

IDEFICS3 = Tower(
    "idefics3",
    ("idefics3", "smolvlm"),
    (*_SIGLIP, Merge(), Dense("mm.model.fc")),
    siglip("vision_model") | {"mm.model.fc": Source("connector.modality_projection.proj")},
    ("vision_model", "connector"),
    layer="vision_model.encoder.layers.{}.",
    sizing=Tiles("LANCZOS"),
    framing=Framing("<image>", closing="<fake_token_around_image>"),
    normal=HALF,
    defaults={
        **_SIGLIP_DEFAULTS,
        "hidden_size": 1152,
        "num_attention_heads": 16,
        "patch_size": 32,
        "layer_norm_eps": 1e-6,
        "scale_factor": 2,
    },
    spellings={"merge": "scale_factor"},
    derive=unswapped,
)


def _pooled_to_its_tokens(config: Config) -> dict[str, Any]:
    side = config.count("image_size") // config.count("patch_size")
    return unswapped(config) | {"merge": side // math.isqrt(config.count("mm_tokens_per_image"))}


GEMMA3 = Tower(
    "gemma3",
    ("gemma3",),
    (*_SIGLIP, Pool(), TowerNorm("mm.soft_emb_norm"), Dense("mm.input_projection", transposed=True)),
    {
        **siglip("vision_tower"),
        "mm.soft_emb_norm": plus_one("multi_modal_projector.mm_soft_emb_norm"),
        "mm.input_projection": Source("multi_modal_projector.mm_input_projection_weight", bare=True),
    },
    ("vision_tower", "multi_modal_projector"),
    layer="vision_tower.encoder.layers.{}.",
    dropped=r"vision_tower\.head\.",
    sizing=Sizing("BILINEAR"),
    framing=Framing("<start_of_image>", "\n\n<start_of_image>", "<end_of_image>\n\n"),
    normal=HALF,
    defaults={**_SIGLIP_DEFAULTS, "layer_norm_eps": 1e-6, "mm_tokens_per_image": 256},
    derive=_pooled_to_its_tokens,
)


@dataclass(frozen=True)
class _Merger:
    """A module of the merger that follows the layer which the request's prefix names."""

    module: str

    def first_name(self, request: Request) -> str:
        layer = int(request.prefix.split(".")[-2])
        index = request.config.numbers("deepstack_visual_indexes").index(layer)
        return f"visual.deepstack_merger_list.{index}.{self.module}.{request.suffix}"

    def build(self, request: Request) -> LazyTensor:
        return request.take(self.first_name(request), request.shape)


def _qwens_grid(config: Config) -> dict[str, Any]:
    side = math.isqrt(config.count("num_position_embeddings"))
    return {"image_size": side * config.count("patch_size"), "layer_norm_eps": 1e-6, "merge": 2}


_DEEPSTACK = (
    Merge(),
    TowerNorm("v.deepstack.{}.norm", centered=True),
    Dense("v.deepstack.{}.fc1", "same", bias=True),
    Gelu(),
    Dense("v.deepstack.{}.fc2", bias=True),
)

QWEN3VL = Tower(
    "qwen3vl_merger",
    ("qwen3_vl", "qwen3_vl_moe"),
    (
        Patches(bias=True, frames=2),
        Positions(),
        Blocks(classic=True, fused=True, rope=GridRope("half"), branch=_DEEPSTACK),
        TowerNorm("v.post_ln", centered=True),
        Merge(),
        Dense("mm.0", "same", bias=True),
        Gelu(),
        Dense("mm.2", bias=True),
    ),
    {
        **frame_kernels("visual.patch_embed.proj"),
        "v.position_embd": Source("visual.pos_embed"),
        **in_blocks("v", ln1="norm1", ln2="norm2", attn_qkv="attn.qkv", attn_out="attn.proj"),
        **in_blocks("v", ffn_up="mlp.linear_fc1", ffn_down="mlp.linear_fc2"),
        "v.deepstack.{}.norm": _Merger("norm"),
        **{f"v.deepstack.{{}}.{name}": _Merger(f"linear_{name}") for name in ("fc1", "fc2")},
        "v.post_ln": Source("visual.merger.norm"),
        "mm.0": Source("visual.merger.linear_fc1"),
        "mm.2": Source("visual.merger.linear_fc2"),
    },
    ("visual",),
    layer="visual.blocks.{}.",
    merge_key="spatial_merge_size",
    sizing=WithinArea(least_tokens=8),
    framing=Framing("<|image_pad|>"),
    normal=CLIP,
    defaults={
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "depth": 27,
        "num_heads": 16,
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    },
    spellings={"num_hidden_layers": "depth", "num_attention_heads": "num_heads"},
    fixed={"spatial_merge_size": 2, "temporal_patch_size": 2},
    derive=_qwens_grid,
)

QWEN35 = replace(
    QWEN3VL,
    model_types=("qwen3_5", "qwen3_5_moe", "qwen4_exp"),
    derive=lambda config: _qwens_grid(config) | {"deepstack_visual_indexes": []},
)


_GEMMA4_FRAMING = Framing("<|image|>", "<|image>", "<image|>")
_GEMMA4_SIZING = WithinArea(most_tokens=280, fills=True)
_GEMMA4_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6, "image_size": 224}
_GEMMA4_SPELLINGS = {"layer_norm_eps": "rms_norm_eps", "merge": "pooling_kernel_size"}

GEMMA4 = Tower(
    "gemma4v",
    ("gemma4",),
    (
        Patches(signed=True),
        Positions(axes=True),
        Blocks(sandwich=True, always_gelu=True, rope=GridRope("quarter", 100, columns_first=True)),
        Pool(root_scaled=True),
        Standardize(),
        TowerNorm(),
        Dense("mm.input_projection"),
    ),
    {
        "v.patch_embd": by_pixel("vision_tower.patch_embedder.input_proj"),
        "v.position_embd": Source("vision_tower.patch_embedder.position_embedding_table", bare=True),
        **in_blocks("v", "_layernorm", ln1="input", attn_post_norm="post_attention"),
        **in_blocks("v", "_layernorm", ln2="pre_feedforward", ffn_post_norm="post_feedforward"),
        **in_blocks("v", attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm"),
        **in_blocks(
            "v", "_proj.linear", **{f"attn_{x}": f"self_attn.{x[0]}" for x in ("q", "k", "v", "out")}
        ),
        **in_blocks("v", "_proj.linear", **{f"ffn_{x}": f"mlp.{x}" for x in ("gate", "up", "down")}),
        **{f"v.{name}": Source(f"vision_tower.{name}", bare=True) for name in ("std_bias", "std_scale")},
        "mm.input_projection": Source("embed_vision.embedding_projection"),
    },
    ("vision_tower", "embed_vision"),
    layer="vision_tower.encoder.layers.{}.",
    sizing=_GEMMA4_SIZING,
    framing=_GEMMA4_FRAMING,
    defaults={
        **_GEMMA4_DEFAULTS,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "position_embedding_size": 10240,
    },
    spellings=_GEMMA4_SPELLINGS | {"hidden_act": "hidden_activation"},
)


def _by_channel(config: Config, columns: int) -> tuple[int, Order]:
    return columns, np.arange(columns).reshape(-1, 3).T.ravel()


GEMMA4_UNIFIED = Tower(
    "gemma4uv",
    ("gemma4_unified",),
    (
        Merge(by_channel=True, pixels=True),
        TowerNorm("v.patch_norm.1", centered=True, epsilon=1e-5),
        Dense("v.patch_embd", "tower", bias=True),
        TowerNorm("v.patch_norm.2", centered=True, epsilon=1e-5),
        Positions(axes=True),
        TowerNorm("v.patch_norm.3", centered=True, epsilon=1e-5),
        TowerNorm(),
        Dense("mm.input_projection"),
    ),
    {
        "v.patch_norm.1": SelectColumns(Source("vision_embedder.patch_ln1"), _by_channel),
        "v.patch_embd": SelectColumns(Source("vision_embedder.patch_dense"), _by_channel),
        "v.patch_embd.bias": Source("vision_embedder.patch_dense"),
        "v.patch_norm.2": Source("vision_embedder.patch_ln2"),
        "v.position_embd": Rearranged(
            Source("vision_embedder.pos_embedding", bare=True),
            lambda axes, positions, width: (positions, axes, width),
            lambda x: x.swapaxes(0, 1),
        ),
        "v.patch_norm.3": Source("vision_embedder.pos_norm"),
        "mm.input_projection": Source("embed_vision.embedding_projection"),
    },
    ("vision_embedder", "embed_vision"),
    sizing=_GEMMA4_SIZING,
    framing=_GEMMA4_FRAMING,
    defaults={**_GEMMA4_DEFAULTS, "mm_embed_dim": 3840, "mm_posemb_size": 1120},
    spellings={
        **_GEMMA4_SPELLINGS,
        "hidden_size": "mm_embed_dim",
        "position_embedding_size": "mm_posemb_size",
    },
)

_ROW_BREAK = SelectRows(
    Source("embed_tokens"), lambda c, rows: (c.count("text_rows"), np.array([c.count("break_id")]))
)

PIXTRAL = Tower(
    "pixtral",
    ("mistral3",),
    (
        Patches(),
        TowerNorm("v.pre_ln"),
        Blocks(rope=GridRope("interleaved", staggered=True)),
        TowerNorm("mm.input_norm"),
        Merge(by_channel=True),
        Dense("mm.patch_merger", "tower"),
        Dense("mm.1", bias="multimodal_projector_bias"),
        Gelu(),
        Dense("mm.2", bias="multimodal_projector_bias"),
        RowBreaks(),
    ),
    {
        "v.patch_embd": Source("vision_tower.patch_conv"),
        "v.pre_ln": Source("vision_tower.ln_pre"),
        **in_blocks("v", ln1="attention_norm", ln2="ffn_norm"),
        **in_blocks("v", attn_v="attention.v_proj", attn_out="attention.o_proj"),
        **{f"v.blk.{{}}.attn_{side}": paired(Source(f"attention.{side}_proj")) for side in "qk"},
        **in_blocks("v", **{f"ffn_{x}": f"feed_forward.{x}_proj" for x in ("gate", "up", "down")}),
        "mm.input_norm": Source("multi_modal_projector.norm"),
        "mm.patch_merger": Source("multi_modal_projector.patch_merger.merging_layer"),
        **{f"mm.{number}": Source(f"multi_modal_projector.linear_{number}") for number in (1, 2)},
        RowBreaks.name: Reshaped(_ROW_BREAK, lambda width: (1, width)),
    },
    ("vision_tower", "multi_modal_projector"),
    layer="vision_tower.transformer.layers.{}.",
    merge_key="spatial_merge_size",
    sizing=WithinEdge(),
    framing=Framing("[IMG]", closing="[IMG_END]"),
    normal=CLIP,
    defaults={
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "image_size": 1024,
        "num_attention_heads": 16,
        "patch_size": 16,
        "hidden_act": "gelu",
        "spatial_merge_size": 2,
        "multimodal_projector_bias": False,
    },
    spellings={"merge": "spatial_merge_size"},
    fixed={"vision_feature_layer": -1, "projector_hidden_act": "gelu"},
    derive=lambda config: {"layer_norm_eps": 1e-5},
)


def _inklings_sizes(config: Config) -> dict[str, Any]:
    width = config.count("intermediate_size", int(config.count("hidden_size") * config.real("mlp_ratio")))
    side = config.count("posemb_grid_size") * config.count("patch_size")
    return {"intermediate_size": width, "image_size": side, "merge": config.count("spatial_merge_size")}


_EMBEDDINGS = "visual.backbone.embeddings"

INKLING2 = Tower(
    "inkling2v",
    ("inkling2", "inkling2_loop"),
    (
        Patches(),
        Positions(filter="bilinear"),
        Blocks(
            classic=True, classed=True, always_gelu=True, rope=GridRope("interleaved", columns_first=True)
        ),
        Merge(),
        Dense("mm.1", "own", "projector_bias"),
        Gelu(),
        Dense("mm.2", bias="projector_bias"),
    ),
    {
        "v.patch_embd": by_pixel(f"{_EMBEDDINGS}.patch_embedding"),
        "v.position_embd": Source(f"{_EMBEDDINGS}.position_embedding", bare=True),
        CLASS_TOKEN[0]: Source(f"{_EMBEDDINGS}.class_embedding", bare=True),
        CLASS_TOKEN[1]: Source(f"{_EMBEDDINGS}.cls_position_embedding", bare=True),
        "v.pre_ln": Source("visual.backbone.ln_pre"),
        **in_blocks(
            "v", ln1="ln_1", ln2="ln_2", ls1="ls_1", ls2="ls_2", ffn_up="mlp.c_fc", ffn_down="mlp.c_proj"
        ),
        **in_blocks("v", **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")}),
        "mm.1": Source("visual.proj_in"),
        "mm.2": Source("visual.proj_out"),
    },
    ("visual",),
    layer="visual.backbone.layers.{}.",
    merge_key="spatial_merge_size",
    sizing=Padded(),
    framing=Framing("<|unused_200054|>"),
    normal=HALF,
    defaults={
        "hidden_size": 1024,
        "num_hidden_layers": 23,
        "num_attention_heads": 16,
        "mlp_ratio": 4.0,
        "patch_size": 20,
        "posemb_grid_size": 32,
        "spatial_merge_size": 2,
        "projection_hidden_dim": 4096,
        "layer_norm_eps": 1e-5,
        "hidden_act": "gelu",
    },
    spellings={"patch_size": "native_patch_size", "spatial_merge_size": "adapter_merge_size"},
    fixed={"hidden_act": "gelu"},
    derive=_inklings_sizes,
)

TOWERS = IDEFICS3, QWEN3VL, QWEN35, GEMMA3, GEMMA4, GEMMA4_UNIFIED, PIXTRAL, INKLING2
