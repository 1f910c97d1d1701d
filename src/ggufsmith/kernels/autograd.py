"""The gradients that torch cannot derive: of a matmul by stored weights, and of a mix of rows.

Only activations get gradients. Each forward pass is the backend's own, so it may be one of our kernels.
"""

from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ggufsmith.kernels import torch_matmul
from ggufsmith.kernels.operands import FloatWeight, Route, Weight, pages

if TYPE_CHECKING:
    from ggufsmith.kernels.ops import Ops


def add_input_gradient(
    ops: "Ops", result: Tensor, gradient: Tensor, weight: Weight, offsets: list[int]
) -> None:
    """Adds gradient [rows, outputs] times the weight to result [rows, inputs], within those offsets.

    A weight in blocks is dequantized a part at a time.
    """
    if isinstance(weight, FloatWeight):
        rows = slice(offsets[0], offsets[-1])
        within = [offset - offsets[0] for offset in offsets]
        result[rows] += torch_matmul.product(gradient[rows], weight.data, weight.scale, within)
        return
    height = weight.rows // weight.matrices
    rows_at_once = max(1, ops.memory.dequantized_weights // weight.columns)
    # A CPU gains nothing by more than one matrix.
    matrices_at_once = max(1, rows_at_once // height) if ops.memory.on_gpu else 1
    for first, top in product(range(0, weight.matrices, matrices_at_once), range(0, height, rows_at_once)):
        own_offsets = offsets[first : first + matrices_at_once + 1]
        rows = slice(own_offsets[0], own_offsets[-1])
        outputs = slice(top, top + rows_at_once)
        values = ops.dequantize(weight.data[first : first + matrices_at_once, outputs], weight.type)
        within = [offset - own_offsets[0] for offset in own_offsets]
        ops.algebra.add_grouped_product(result[rows], gradient[rows, outputs], values, within)


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, ops: "Ops", weight: Weight, route: Route | None) -> Tensor:
        context.operands = ops, weight, route, len(x)
        return ops.matmul(weight, x.detach(), route)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        ops, weight, route, tokens = context.operands
        gradient = gradients[0].contiguous()
        offsets = route.host_offsets if route else [0, tokens]
        result = ops.algebra.zeros(len(gradient), weight.columns).to(gradient.dtype)
        for first, page in pages(weight):
            ops.add_input_gradient(result, gradient, page, offsets[first : first + page.matrices + 1])
        if route and route.input_rows is not None:
            # Each token has equally many rows. A GPU's scattered sums would come in any order.
            rows_of_token = route.input_rows.argsort(stable=True).view(tokens, -1)
            result = ops.mix(result, rows_of_token, result.new_ones(rows_of_token.shape))
        return result, None, None, None


class Mix(torch.autograd.Function):
    """`Ops.mix`, where each row of x is indexed once. Its backward pass makes no copy of the whole of x."""

    @staticmethod
    def forward(context: Any, x: Tensor, ops: "Ops", indices: Tensor, weights: Tensor) -> Tensor:
        context.device = ops.device
        context.save_for_backward(x, indices, weights)
        return ops.mix(x.detach(), indices, weights.detach())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, Tensor]:
        x, indices, weights = context.saved_tensors
        [gradient] = gradients
        x_gradient = torch.empty_like(x)
        weight_gradients = []
        for rows, weight in zip(indices.unbind(1), weights.unbind(1), strict=True):
            context.device.scatter_rows(x_gradient, rows, gradient * weight[:, None])
            weight_gradients.append((x.index_select(0, rows) * gradient).sum(1))
        return x_gradient, None, None, torch.stack(weight_gradients, 1)


class _Seed(torch.autograd.Function):
    """A scalar whose gradient by x is given."""

    @staticmethod
    def forward(context: Any, x: Tensor, gradient: Tensor) -> Tensor:
        context.gradient = gradient
        return x.new_zeros(())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.gradient, None


def backpropagate(x: Tensor, gradient: Tensor) -> None:
    """`x.backward(gradient)`, which would spend a second on importing sympy to compare their shapes."""
    _Seed.apply(x, gradient).backward()  # type: ignore[no-untyped-call]
