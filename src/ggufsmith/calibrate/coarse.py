"""A model's large matrices in fewer bits, for passes whose statistics need no exact activations."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.roles import is_quantizable, layer_of
from ggufsmith.formats.source import Layout, Tensor, WeightSource
from ggufsmith.kernels.codec import transcode
from ggufsmith.runtime.backend import Backend

_LARGE = 1 << 18  # weights. Smaller tensors take too little time to be worth an error.


def _rounded(tensor: Tensor, type: BlockType, threads: int) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        def rounded(rows: tuple[int, int]) -> Bytes:
            return transcode(tensor.read(start + rows[0], start + rows[1]), tensor.type, type)[0]

        with ThreadPoolExecutor(threads) as pool:
            return np.concatenate([*pool.map(rounded, Layout((stop - start, tensor.columns), type).tiles())])

    return Tensor(tensor.shape, type, read)


def coarse_tensors(source: WeightSource, backend: Backend, *types: BlockType) -> dict[str, Tensor]:
    """Each in the first of the types that fits it. There are none unless a CPU multiplies in integers, which
    is up to three times as fast as in floats."""
    if backend.ops.name != "cpu" or backend.activations != "int8":
        return {}
    return {
        name: _rounded(tensor, fitting[0], backend.encoder.threads)
        for name, tensor in source.tensors.items()
        if layer_of(name) is not None and is_quantizable(name, tensor.shape)
        if tensor.weights >= _LARGE and not tensor.type.quantized
        if (fitting := [type for type in types if tensor.columns % type.size == 0])
    }
