"""A model with its large matrices in 8 bits, which a CPU multiplies three times as fast as floats."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.blocks import Q8_0
from ggufsmith.formats.roles import is_quantizable, layer_of
from ggufsmith.formats.source import Layout, Tensor, WeightSource
from ggufsmith.kernels.codec import transcode

_LARGE = 1 << 19  # weights. Smaller tensors take too little time to be worth an error.


def _in_eight_bits(tensor: Tensor, threads: int) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        def rounded(rows: tuple[int, int]) -> Bytes:
            return transcode(tensor.read(start + rows[0], start + rows[1]), tensor.type, Q8_0)[0]

        with ThreadPoolExecutor(threads) as pool:
            return np.concatenate([*pool.map(rounded, Layout((stop - start, tensor.columns), Q8_0).tiles())])

    return Tensor(tensor.shape, Q8_0, read)


def coarsened(source: WeightSource, threads: int) -> WeightSource:
    """Matrices are rounded as they are read."""
    rounded = {
        name: _in_eight_bits(tensor, threads)
        for name, tensor in source.tensors.items()
        if layer_of(name) is not None and is_quantizable(name, tensor.shape)
        if tensor.weights >= _LARGE and not tensor.type.quantized and tensor.columns % Q8_0.size == 0
    }
    return replace(source, tensors={**source.tensors, **rounded})
