"""A vision tower's transformer layer, built from the text model's pieces."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ggufsmith.arch.projectors import steps
from ggufsmith.base.arrays import Floats
from ggufsmith.formats.blocks import F32
from ggufsmith.kernels.operands import AttentionParams
from ggufsmith.runtime.layers.feed_forward import Mlp
from ggufsmith.runtime.layers.functional import identity
from ggufsmith.runtime.layers.linear import ClippedLinear
from ggufsmith.runtime.layers.loader import TensorLoader
from ggufsmith.runtime.layers.norm import Norm
from ggufsmith.runtime.layers.rope import apply_rope, cos_sin_of


def tower_norm(load: TensorLoader, settings: steps.TowerSettings, step: steps.TowerNorm, size: int) -> Norm:
    """A norm over `size` values. One without a name has no learned weight."""
    weight = load.floats(step.name) if step.name else load.constant(size)
    epsilon = step.epsilon or settings.real("attention.layer_norm_epsilon")
    return Norm(load.ops, weight, epsilon, load.bias(step.name), centered=step.centered)


def grid_cos_sin(rope: steps.GridRope, positions: NDArray[np.int64], head_dim: int) -> Floats:
    """The table [patches, head_dim / 2, 2] of 2D RoPE, for the patches' rows and columns: [2, patches]."""
    frequencies = rope.base ** (-np.arange(0, head_dim, 4) / head_dim)
    rows, columns = positions[..., None]
    first, second = (columns, rows) if rope.columns_first else (rows, columns)
    stagger = rope.base ** (-2 / head_dim) if rope.staggered else 1
    return cos_sin_of(np.concatenate([first * frequencies, second * frequencies * stagger], 1))


def _interleave_pairs(x: Tensor, rope: steps.GridRope) -> Tensor:
    """Reorders each head of x [1, patches, heads, head_dim], so that the values of a RoPE pair are adjacent.

    Scores do not depend on the order of a head's values, so the order is never restored.
    """
    sections = {"interleaved": x.shape[3] // 2, "half": 1, "quarter": 2}[rope.partner]
    return x.view(*x.shape[:3], sections, 2, -1).transpose(4, 5).reshape(x.shape)


def _activation(step: steps.Blocks, settings: steps.TowerSettings) -> str:
    if settings.flag(".use_silu", False) and not step.always_gelu:
        return "unfused_silu"
    if step.always_gelu or settings.flag(".use_gelu", False):
        return "exact_gelu" if settings.exact.get("exact_blocks") else "gelu"
    return "quick_gelu"


def _window_spans(length: int, side: int) -> list[slice]:
    """The part of an axis that whole windows cover, and the rest, where there is any."""
    whole = length - length % side
    return [slice(start, stop) for start, stop in ((0, whole), (whole, length)) if stop > start]


class GridAttention:
    """Attention among all patches, or within square windows, which are smaller at the grid's far edges."""

    def __init__(
        self, step: steps.Blocks, load: TensorLoader, settings: steps.TowerSettings, index: int, width: int
    ) -> None:
        prefix = f"v.blk.{index}."
        self.ops = load.ops
        self.step = step
        self.head_dim = width // settings.heads
        self.window = step.windows.side(settings, index) if step.windows else 0

        def head_norm(name: str, present: bool) -> Callable[[Tensor], Tensor]:
            return tower_norm(load, settings, steps.TowerNorm(name), self.head_dim) if present else identity

        qkv_names = ["attn_qkv"] if step.fused else ["attn_q", "attn_k", "attn_v"]
        self.qkv_projs = [ClippedLinear(load, prefix + name) for name in qkv_names]
        self.q_norm = head_norm(f"{prefix}attn_q_norm", step.sandwich or step.hybrid)
        self.k_norm = head_norm(f"{prefix}attn_k_norm", step.sandwich or step.hybrid)
        self.v_norm = head_norm("", step.sandwich)
        self.params = AttentionParams(1 if step.sandwich else self.head_dim**-0.5, causal=False)
        self.o_proj = ClippedLinear(load, f"{prefix}attn_out")

    def __call__(self, x: Tensor, cos_sin: Tensor | None, columns: int) -> Tensor:
        projected = [linear(x) for linear in self.qkv_projs]
        if self.step.fused:
            projected = [*projected[0].chunk(3, 1)]
        q, k, v = (y.reshape(1, len(x), -1, self.head_dim).contiguous() for y in projected)
        q = self.q_norm(q)
        k = self.k_norm(k)
        v = self.v_norm(v)
        if self.step.rope and cos_sin is not None:
            q = apply_rope(self.ops, _interleave_pairs(q, self.step.rope), cos_sin)
            k = apply_rope(self.ops, _interleave_pairs(k, self.step.rope), cos_sin)
        output = self._attend_in_windows([q, k, v], columns) if self.window else self._attend(q, k, v)
        return self.o_proj(output.reshape(x.shape))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All of [windows, patches, heads, head_dim]."""
        windows, patches, kv_heads, _ = k.shape
        keys = self.ops.new_cache(F32, windows, kv_heads, patches, self.head_dim)
        values = self.ops.new_cache(F32, windows, kv_heads, patches, self.head_dim)
        return self.ops.attend(q, k, v, keys, values, [(slot, 0) for slot in range(windows)], self.params)

    def _attend_in_windows(self, qkv: list[Tensor], columns: int) -> Tensor:
        """Cuts the grid into at most four regions, each of which has windows of one size."""
        grids = [x.reshape(-1, columns, *x.shape[2:]) for x in qkv]  # [rows, columns, heads, head_dim]
        bands = []
        for rows in _window_spans(len(grids[0]), self.window):
            spans = _window_spans(columns, self.window)
            regions = [self._attend_in_region([x[rows, span] for x in grids]) for span in spans]
            bands.append(torch.cat(regions, 1))
        return torch.cat(bands)

    def _attend_in_region(self, qkv: list[Tensor]) -> Tensor:
        rows, columns = qkv[0].shape[:2]
        height = min(rows, self.window)
        width = min(columns, self.window)
        windows = [
            x.reshape(rows // height, height, columns // width, width, -1).transpose(1, 2) for x in qkv
        ]
        count = rows * columns // (height * width)
        q, k, v = (x.reshape(count, height * width, -1, self.head_dim).contiguous() for x in windows)
        output = self._attend(q, k, v).reshape(windows[0].shape)
        return output.transpose(1, 2).reshape(rows, columns, -1)


class GridConvolution:
    """LFM2's gated short convolution, with a depthwise 3 x 3 kernel over the grid."""

    def __init__(self, load: TensorLoader, index: int) -> None:
        prefix = f"v.blk.{index}.conv2d_"
        self.in_proj = ClippedLinear(load, f"{prefix}in_proj")
        kernel = load.array(f"{prefix}spatial.weight").reshape(-1, 9)
        self.taps = load.to_device(np.ascontiguousarray(kernel.T)).view(3, 3, -1)
        self.out_proj = ClippedLinear(load, f"{prefix}out_proj")

    def __call__(self, x: Tensor, cos_sin: Tensor | None, columns: int) -> Tensor:
        rows = len(x) // columns
        input_gate, output_gate, u = self.in_proj(x).view(rows, columns, -1).chunk(3, 2)
        padded = torch.nn.functional.pad(input_gate * u, (0, 0, 1, 1, 1, 1))
        y = torch.zeros_like(u)
        for top, left in np.ndindex(3, 3):
            y = y + padded[top : top + rows, left : left + columns] * self.taps[top, left]
        return self.out_proj((output_gate * y).reshape(x.shape))


class VisionLayer:
    """A pre-norm layer over a grid of patches. Dosovitskiy et al., arXiv 2010.11929."""

    def __init__(
        self, step: steps.Blocks, load: TensorLoader, settings: steps.TowerSettings, index: int, width: int
    ) -> None:
        prefix = f"v.blk.{index}."

        def linear(name: str) -> ClippedLinear:
            return ClippedLinear(load, prefix + name)

        def sandwich_norm(name: str) -> Callable[[Tensor], Tensor]:
            return tower_norm(load, settings, steps.TowerNorm(name), width) if step.sandwich else identity

        self.mixer_norm = tower_norm(load, settings, steps.TowerNorm(f"{prefix}ln1", step.classic), width)
        self.mixer: GridAttention | GridConvolution
        if step.is_convolved(settings, index):
            self.mixer = GridConvolution(load, index)
        else:
            self.mixer = GridAttention(step, load, settings, index, width)
        self.mixer_scale = load.floats(f"{prefix}ls1") if step.classed else None
        self.mixer_post_norm = sandwich_norm(f"{prefix}attn_post_norm")

        self.mlp_norm = tower_norm(load, settings, steps.TowerNorm(f"{prefix}ln2", step.classic), width)
        in_projs = [linear("ffn_up")] if step.classic else [linear("ffn_gate"), linear("ffn_up")]
        self.mlp = Mlp(load.ops, in_projs, linear("ffn_down"), _activation(step, settings))
        self.mlp_scale = load.floats(f"{prefix}ls2") if step.classed else None
        self.mlp_post_norm = sandwich_norm(f"{prefix}ffn_post_norm")

    def __call__(self, x: Tensor, cos_sin: Tensor | None, columns: int) -> Tensor:
        """x and the result: [patches, width], row by row of a grid with that many columns."""
        y = self.mixer(self.mixer_norm(x), cos_sin, columns)
        if self.mixer_scale is not None:
            y = y * self.mixer_scale
        x = x + self.mixer_post_norm(y)

        y = self.mlp(self.mlp_norm(x))
        if self.mlp_scale is not None:
            y = y * self.mlp_scale
        return x + self.mlp_post_norm(y)
