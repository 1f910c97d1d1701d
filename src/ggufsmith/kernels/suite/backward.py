"""The case of a backward pass, on which measured types rest."""

import torch
from torch import Tensor

from ggufsmith.formats.blocks import F16, BlockType
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.operands import AttentionParams, Route
from ggufsmith.kernels.ops import with_gradients
from ggufsmith.kernels.suite.case import Case, CaseInputs, Run
from ggufsmith.kernels.suite.weights import random_rows

_TOKENS = 12
_HEADS = 4
_WIDTH = 256
_EXPERTS = 3
# Each of two matmuls rounds to half precision on the way forward, and again on the way back.
_FOUR_HALF_PRODUCTS = 2**-8


def backward(type: BlockType) -> Case:
    """The gradient through a norm, a matmul, attention and a mixture of experts, in that order."""

    def gradient(given: CaseInputs) -> Tensor:
        ops = given.ops.for_autograd()
        dense = Layout((_WIDTH, _WIDTH), type)
        experts = Layout((_EXPERTS, _WIDTH, _WIDTH), type)
        x = given.normal(_TOKENS, _WIDTH).requires_grad_()

        normed = ops.rms_norm(x, given.normal(_WIDTH, spread=1 / _WIDTH**0.5), 1e-5)
        q = ops.matmul(ops.load(dense, random_rows(given, dense)), normed).view(1, _TOKENS, _HEADS, -1)
        keys, values = (ops.new_cache(F16, 1, _HEADS, _TOKENS, q.shape[3]) for _ in range(2))
        attended = ops.attend(q, q.flip(1), q, keys, values, [(0, 0)], AttentionParams(0.1)).reshape(
            _TOKENS, -1
        )

        every_token = given.put(torch.arange(_TOKENS).repeat(_EXPERTS))
        route = Route(given.put(torch.arange(_EXPERTS + 1) * _TOKENS), every_token)
        results = ops.matmul(ops.load(experts, random_rows(given, experts)), attended, route)
        rows_of_token = given.put(torch.arange(_EXPERTS * _TOKENS).view(_EXPERTS, -1).T.contiguous())
        mixed = ops.mix(results, rows_of_token, given.normal(_TOKENS, _EXPERTS))

        mixed.backward(given.normal(_TOKENS, _WIDTH))  # type: ignore[no-untyped-call]
        assert x.grad is not None
        return x.grad

    def prepare(given: CaseInputs) -> Run:
        def run() -> Tensor:
            with with_gradients():
                return gradient(given)

        return run

    return Case("backward", type, f"{_TOKENS}x{_WIDTH}", prepare, _FOUR_HALF_PRODUCTS)
