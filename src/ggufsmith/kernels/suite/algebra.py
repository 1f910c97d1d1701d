"""Cases of GPTQ's algebra. On a GPU that is torch's, whose precision a setting or a container can lower."""

import torch

from ggufsmith.formats.blocks import F32
from ggufsmith.kernels.suite.case import Case, CaseInputs, Run


def products(matrices: int, depth: int, size: int) -> Case:
    def prepare(given: CaseInputs) -> Run:
        a = given.normal(matrices, depth, size)
        b = given.normal(matrices, depth, size)
        if given.exact:
            return lambda: a.mT @ b
        return lambda: given.ops.algebra.product(a, b)

    return Case("products", F32, f"{matrices}x{depth}x{size}", prepare)


def factor(matrices: int, size: int) -> Case:
    """The inverse of a Cholesky factor."""

    def prepare(given: CaseInputs) -> Run:
        noise = given.on_host(matrices, size, size)
        h = given.put(noise + noise.mT + 4 * size**0.5 * torch.eye(size))
        if given.exact:
            # `inverse` goes through MKL's batched LU, which fails once torch has been given a thread count.
            identity = torch.eye(size, dtype=h.dtype)
            return lambda: torch.linalg.solve_triangular(torch.linalg.cholesky(h), identity, upper=False)
        return lambda: given.ops.algebra.factor_blocks(h)[1]

    return Case("factor", F32, f"{matrices}x{size}", prepare)
