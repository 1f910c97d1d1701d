"""The towers that hear. They are converted, and our runtime does not run them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.layouts import convolution
from ggufsmith.arch.projectors.common import in_blocks
from ggufsmith.arch.projectors.steps import TowerSettings, TowerSlot, TowerStep
from ggufsmith.arch.projectors.tower import Tower
from ggufsmith.arch.transforms import Mapped, Source

_MEL_BINS = 128
_TAPS = 5


@dataclass(frozen=True)
class Conformer(TowerStep):
    """Two strided convolutions over a mel spectrogram, and layers of attention and a short convolution
    between two feed-forward blocks."""

    def keys(self, config: Config) -> Keys:
        channels = config.numbers("subsampling_conv_channels")
        if len(channels) != 2 or channels[0] != _MEL_BINS:
            raise config.unsupported(
                "subsampling_conv_channels", f"There are two, and the first is {_MEL_BINS}."
            )
        return {
            "block_count": config.layers,
            "feed_forward_length": 4 * config.count("hidden_size"),
            "attention.head_count": config.heads,
            "num_mel_bins": _MEL_BINS,
            "subsampling_channels": int(channels[1]),
            "output_length": config.count("output_proj_dims"),
        }

    def slots(self, s: TowerSettings, width: int) -> Iterator[TowerSlot]:
        width = s.hidden
        channels = s.count("subsampling_channels")
        last = s.count("output_length")
        for index, shape in enumerate(((_MEL_BINS, 1), (channels, _MEL_BINS))):
            yield TowerSlot(f"a.conv1d.{index}", (*shape, 3, 3))
            yield TowerSlot(f"a.conv1d.{index}.norm", shape[:1])
        yield TowerSlot("a.input_projection", (width, _MEL_BINS // 4 * channels))
        shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out", "conv_pw2"), (width, width))
        shapes["conv_pw1"] = 2 * width, width
        norms = ["attn_pre_norm", "attn_post_norm", "conv_norm", "norm_conv", "ln2"]
        for end in ("", "_1"):
            shapes |= {f"ffn_up{end}": (4 * width, width), f"ffn_down{end}": (width, 4 * width)}
            norms += [f"ffn_norm{end}", f"ffn_post_norm{end}"]
        for block in (f"a.blk.{layer}" for layer in range(s.depth)):
            for name, shape in shapes.items():
                yield TowerSlot(f"{block}.{name}", shape, clamped="use_clipped_linears", multiplied=True)
            yield from (TowerSlot(f"{block}.{name}", (width,)) for name in norms)
            yield TowerSlot(f"{block}.attn_k_rel", (width, width), multiplied=True)
            yield TowerSlot(f"{block}.per_dim_scale", (width // s.heads,))
            yield TowerSlot(f"{block}.conv_dw", (width, _TAPS))
        yield TowerSlot("a.pre_encode.out", (last, width), bias=True, multiplied=True)
        yield TowerSlot("mm.a.input_projection", (s.text_width, last), multiplied=True)


@dataclass(frozen=True)
class Frames(TowerStep):
    """The embedding of raw audio: each run of samples is normed, and mapped to a token."""

    def keys(self, config: Config) -> Keys:
        return {"num_mel_bins": config.count("hidden_size")}

    def slots(self, s: TowerSettings, width: int) -> Iterator[TowerSlot]:
        yield TowerSlot("mm.a.input_projection", (s.text_width, s.hidden), multiplied=True)


_PROJECTION = {"mm.a.input_projection": Source("embed_audio.embedding_projection")}
_SUBSAMPLING = "audio_tower.subsample_conv_projection"
_FEED_FORWARD = {"ffn_norm": "pre_layer_norm", "ffn_post_norm": "post_layer_norm"}
_FEED_FORWARD |= {"ffn_up": "ffw_layer_1.linear", "ffn_down": "ffw_layer_2.linear"}

GEMMA4 = Tower(
    "gemma4a",
    ("gemma4",),
    (Conformer(),),
    {
        **{f"a.conv1d.{index}": Source(f"{_SUBSAMPLING}.layer{index}.conv") for index in (0, 1)},
        **{f"a.conv1d.{index}.norm": Source(f"{_SUBSAMPLING}.layer{index}.norm") for index in (0, 1)},
        "a.input_projection": Source(f"{_SUBSAMPLING}.input_proj_linear"),
        **in_blocks("a", **{name: f"feed_forward1.{module}" for name, module in _FEED_FORWARD.items()}),
        **in_blocks(
            "a", **{f"{name}_1": f"feed_forward2.{module}" for name, module in _FEED_FORWARD.items()}
        ),
        **in_blocks("a", attn_pre_norm="norm_pre_attn", attn_post_norm="norm_post_attn", ln2="norm_out"),
        **in_blocks("a", "_proj.linear", **{f"attn_{side}": f"self_attn.{side}" for side in "qkv"}),
        **in_blocks("a", attn_out="self_attn.post.linear", attn_k_rel="self_attn.relative_k_proj"),
        **in_blocks("a", ".linear", conv_pw1="lconv1d.linear_start", conv_pw2="lconv1d.linear_end"),
        **in_blocks("a", conv_norm="lconv1d.pre_layer_norm", norm_conv="lconv1d.conv_norm"),
        "a.blk.{}.conv_dw": convolution("lconv1d.depthwise_conv1d"),
        "a.blk.{}.per_dim_scale": Mapped(
            Source("self_attn.per_dim_scale", bare=True),
            lambda x: np.logaddexp(0, x, dtype=np.float64).astype(np.float32),
        ),
        "a.pre_encode.out": Source("audio_tower.output_proj"),
        **_PROJECTION,
    },
    ("audio_tower", "embed_audio"),
    layer="audio_tower.layers.{}.",
    modality="audio",
    defaults={
        "hidden_size": 1024,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "output_proj_dims": 1536,
        "subsampling_conv_channels": [128, 32],
        "use_clipped_linears": True,
        "layer_norm_eps": 1e-6,
    },
    fixed={
        "hidden_act": "silu",
        "conv_kernel_size": _TAPS,
        "residual_weight": 0.5,
        "rms_norm_eps": 1e-6,
        "attention_chunk_size": 12,
        "attention_context_left": 13,
        "attention_context_right": 0,
        "attention_logit_cap": 50,
    },
)

GEMMA4_UNIFIED = Tower(
    "gemma4ua",
    ("gemma4_unified",),
    (Frames(),),
    _PROJECTION,
    ("embed_audio",),
    modality="audio",
    defaults={"hidden_size": 640, "rms_norm_eps": 1e-6},
    spellings={"layer_norm_eps": "rms_norm_eps"},
    fixed={"audio_embed_dim": 640},
)

TOWERS = GEMMA4, GEMMA4_UNIFIED
