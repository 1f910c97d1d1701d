import numpy as np

from ggufsmith.calibrate.hessian import Hessian, HessianDiagonal


def hessian_of(x):
    """The Hessian of inputs of [matrices, tokens, columns]."""
    x = x.double()  # subnormal products would be a hundred times as slow on some processors
    squares = x.square().sum(1).numpy()
    return Hessian((x.mT @ x).float(), HessianDiagonal(squares, squares, np.full(len(x), x.shape[1])))
