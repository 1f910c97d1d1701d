import torch

from ggufsmith.calibrate.hessian import Hessian, HessianDiagonal
from ggufsmith.kernels.cpu_algebra import CpuAlgebra


def hessian_of(x):
    """The Hessian of inputs of [matrices, tokens, columns]."""
    x = x.double()  # subnormal products would be a hundred times as slow on some processors
    squares = x.square().sum(1).float()
    tokens = torch.full((len(x),), float(x.shape[1]))
    return Hessian((x.mT @ x).float(), HessianDiagonal(CpuAlgebra(1), squares, squares, tokens))
