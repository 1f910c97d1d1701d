"""Cases of GPTQ's algebra. On a GPU that is torch's, whose precision a setting or a container can lower."""

import torch

from ggufsmith.formats.blocks import F32
from ggufsmith.kernels.algebra import Algebra, CpuAlgebra
from ggufsmith.kernels.gpu.algebra import GpuAlgebra
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.suite.case import Case, Inputs, Run


def _algebra(given: Inputs) -> Algebra:
    return GpuAlgebra(given.ops, 1) if isinstance(given.ops, GpuOps) else CpuAlgebra(1)


def products(matrices: int, depth: int, size: int) -> Case:
    def prepare(given: Inputs) -> Run:
        a, b, algebra = (
            given.normal(matrices, depth, size),
            given.normal(matrices, depth, size),
            _algebra(given),
        )
        return lambda: a.mT @ b if given.exact else algebra.product(a, b)

    return Case("products", F32, f"{matrices}x{depth}x{size}", prepare)


def factor(matrices: int, size: int) -> Case:
    """The inverse of a Cholesky factor."""

    def prepare(given: Inputs) -> Run:
        noise, algebra = given.on_host(matrices, size, size), _algebra(given)
        h = given.put(noise + noise.mT + 4 * size**0.5 * torch.eye(size))
        return lambda: torch.linalg.cholesky(h).inverse() if given.exact else algebra.factor_blocks(h)[1]

    return Case("factor", F32, f"{matrices}x{size}", prepare)
