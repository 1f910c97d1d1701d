"""Matmul on the vendor's BLAS. Activations are float32, and the product may be in half precision.

FP16 has three more bits than BF16 at the same speed, but ends at 65,504. So each matrix and each token is
scaled to a fixed norm first. A dot product is at most the product of two norms, and so cannot overflow.
"""

from itertools import pairwise

import torch
from torch import Tensor

from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.operands import FloatWeight, Route, activation_block

_WEIGHT_NORM = 2**7
_TOKEN_NORM = 2**8
_TINY = 1e-30


def _norms(x: Tensor, dim: int) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, dim=dim, keepdim=True, dtype=torch.float32)
    return norms


def _halves(x: Tensor, divisors: Tensor) -> Tensor:
    """x over float32 divisors with as many dimensions. One pass divides in float32, and rounds to FP16."""
    if x.is_mps:  # torch does not say that its kernels there write another type than they compute in
        return (x / divisors).half()
    return torch.div(x, divisors, out=torch.empty_like(x, dtype=torch.float16))


def float_weight(layout: Layout, values: Tensor, dtype: torch.dtype) -> FloatWeight:
    """A weight in that dtype, from its values [matrices, rows, columns]."""
    if dtype != torch.float16:
        return FloatWeight(layout.shape, layout.type, values.to(dtype))
    # The columns count too, since a backward pass multiplies by them.
    largest_norm = torch.maximum(_norms(values, 1).amax(), _norms(values, 2).amax()).clamp(min=_TINY)
    # Dividing by a power of two changes no significand.
    scale = (largest_norm / _WEIGHT_NORM).log2().ceil().exp2()
    return FloatWeight(layout.shape, layout.type, _halves(values, scale.view(1, 1, 1)), scale)


def round_to_int8(x: Tensor, type: BlockType) -> Tensor:
    """Activations [tokens, columns] as llama.cpp rounds them for a weight of this type."""
    size = activation_block(type)
    if not size:
        return x
    blocks = x.reshape(len(x), x.shape[1] // size, size)
    amax = blocks.abs().amax(-1, keepdim=True)
    codes = (blocks * (amax.new_full((), 127) / amax.clamp(min=_TINY))).round()
    step = amax / 127
    if size == 32:  # Q8_0 keeps its scale in half precision, and Q8_K does not
        step = step.half().to(x.dtype)
    return (codes * step).view(x.shape)


def _by_expert(x: Tensor, matrices: Tensor, offsets: list[int]) -> Tensor:
    """Rows offsets[e] to offsets[e + 1] of x times matrices[e], which is [inputs, outputs]."""
    if len(matrices) == 1:
        return x @ matrices[0]
    spans = [(expert, start, stop) for expert, (start, stop) in enumerate(pairwise(offsets)) if start < stop]
    return torch.cat([x[start:stop] @ matrices[expert] for expert, start, stop in spans or [(0, 0, 0)]])


def product(x: Tensor, matrices: Tensor, scale: Tensor | None, offsets: list[int]) -> Tensor:
    """The rows of x [rows, inputs], each times its own of matrices [experts, inputs, outputs] and `scale`."""
    if scale is None:
        dtype = matrices.dtype if matrices.dtype == torch.bfloat16 else x.dtype
        return _by_expert(x.to(dtype), matrices.to(dtype), offsets).to(x.dtype)
    factors = _norms(x, 1).clamp(min=_TINY) / _TOKEN_NORM
    return _by_expert(_halves(x, factors), matrices, offsets) * (factors * scale)  # which is float32


def routed_rows(x: Tensor, route: Route | None) -> tuple[Tensor, list[int]]:
    """The rows of x in the order of their matrices, and each matrix's offset among them."""
    if route is None:
        return x, [0, len(x)]
    rows = x if route.input_rows is None else x[route.input_rows]
    return rows, route.offsets.tolist()
