"""The rules and settings that several towers share."""

import math
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.transforms import Rearranged, Rule, Source

# The mean and deviation of pixels.
HALF = [0.5] * 3, [0.5] * 3
CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]


def in_blocks(side: str, suffix: str = "", **modules: str) -> dict[str, Rule]:
    return {f"{side}.blk.{{}}.{name}": Source(module + suffix) for name, module in modules.items()}


def siglip(root: str) -> dict[str, Rule]:
    return {
        "v.patch_embd": Source(f"{root}.embeddings.patch_embedding"),
        "v.position_embd": Source(f"{root}.embeddings.position_embedding"),
        "v.post_ln": Source(f"{root}.post_layernorm"),
        **in_blocks("v", ln1="layer_norm1", ln2="layer_norm2", ffn_up="mlp.fc1", ffn_down="mlp.fc2"),
        **in_blocks("v", **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")}),
    }


def unswapped(config: Config) -> dict[str, Any]:
    """Refuses a tower whose MLP matrices llama.cpp would take for those of an old converter."""
    if config.count("intermediate_size") == config.count("hidden_size"):
        raise config.unsupported(
            "intermediate_size", "llama.cpp swaps this tower's two matrices if both are square."
        )
    return {}


def by_pixel(module: str) -> Rule:
    """A kernel that is stored as a matrix, with each pixel's colours together."""
    return Rearranged(
        Source(module), lambda out, *patch: (out, math.prod(patch)), lambda x: x.reshape(len(x), -1, 3).mT
    )


def frame_kernels(module: str, *, matrix: bool = False) -> dict[str, Rule]:
    """The kernels of two frames, from one of [out, 3, 2, patch, patch], which may be stored as a `matrix`."""

    def stored(out: int, colours: int, height: int, width: int) -> tuple[int, ...]:
        return (out, colours * 2 * height * width) if matrix else (out, colours, 2, height, width)

    def kernel(frame: int) -> Rule:
        return Rearranged(Source(module), stored, lambda x: x.reshape(len(x), 3, 2, -1)[:, :, frame])

    return {"v.patch_embd": kernel(0), "v.patch_embd.weight.1": kernel(1)}
