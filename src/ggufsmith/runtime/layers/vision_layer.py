"""A vision tower's transformer layer, built from the text model's pieces."""

from collections.abc import Callable

import numpy as np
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


class VisionLayer:
    """A pre-norm layer in which all patches see each other. Dosovitskiy et al., arXiv 2010.11929."""

    def __init__(
        self, step: steps.Blocks, load: TensorLoader, settings: steps.TowerSettings, index: int, width: int
    ) -> None:
        prefix = f"v.blk.{index}."
        self.ops = load.ops
        self.step = step
        self.heads = settings.heads
        head_dim = width // self.heads

        def linear(name: str) -> ClippedLinear:
            return ClippedLinear(load, prefix + name)

        def sandwich_norm(name: str, size: int) -> Callable[[Tensor], Tensor]:
            return tower_norm(load, settings, steps.TowerNorm(name), size) if step.sandwich else identity

        self.attention_norm = tower_norm(load, settings, steps.TowerNorm(f"{prefix}ln1", step.classic), width)
        qkv_names = ["attn_qkv"] if step.fused else ["attn_q", "attn_k", "attn_v"]
        self.qkv_projs = [linear(name) for name in qkv_names]
        self.q_norm = sandwich_norm(f"{prefix}attn_q_norm", head_dim)
        self.k_norm = sandwich_norm(f"{prefix}attn_k_norm", head_dim)
        self.v_norm = sandwich_norm("", head_dim)
        self.params = AttentionParams(1 if step.sandwich else head_dim**-0.5, causal=False)
        self.o_proj = linear("attn_out")
        self.attention_scale = load.floats(f"{prefix}ls1") if step.classed else None
        self.attention_post_norm = sandwich_norm(f"{prefix}attn_post_norm", width)

        self.mlp_norm = tower_norm(load, settings, steps.TowerNorm(f"{prefix}ln2", step.classic), width)
        in_projs = [linear("ffn_up")] if step.classic else [linear("ffn_gate"), linear("ffn_up")]
        self.mlp = Mlp(load.ops, in_projs, linear("ffn_down"), _activation(step, settings))
        self.mlp_scale = load.floats(f"{prefix}ls2") if step.classed else None
        self.mlp_post_norm = sandwich_norm(f"{prefix}ffn_post_norm", width)

    def __call__(self, x: Tensor, cos_sin: Tensor | None) -> Tensor:
        """x and the result: [patches, width]."""
        y = self._attention(self.attention_norm(x), cos_sin)
        if self.attention_scale is not None:
            y = y * self.attention_scale
        x = x + self.attention_post_norm(y)

        y = self.mlp(self.mlp_norm(x))
        if self.mlp_scale is not None:
            y = y * self.mlp_scale
        return x + self.mlp_post_norm(y)

    def _attention(self, x: Tensor, cos_sin: Tensor | None) -> Tensor:
        ops = self.ops
        patches = len(x)
        projected = [linear(x) for linear in self.qkv_projs]
        if self.step.fused:
            projected = [*projected[0].chunk(3, 1)]
        q, k, v = (y.reshape(1, patches, self.heads, -1).contiguous() for y in projected)
        q = self.q_norm(q)
        k = self.k_norm(k)
        v = self.v_norm(v)
        if self.step.rope and cos_sin is not None:
            q = apply_rope(ops, _interleave_pairs(q, self.step.rope), cos_sin)
            k = apply_rope(ops, _interleave_pairs(k, self.step.rope), cos_sin)
        keys = ops.new_cache(F32, 1, self.heads, patches, k.shape[3])
        values = ops.new_cache(F32, 1, self.heads, patches, v.shape[3])
        output = ops.attend(q, k, v, keys, values, [(0, 0)], self.params)
        return self.o_proj(output.reshape(x.shape))
