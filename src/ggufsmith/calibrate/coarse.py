"""A model's large matrices in fewer bits, for passes whose statistics need no exact activations."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ggufsmith.base.arrays import Bytes
from ggufsmith.formats.blocks import BlockType
from ggufsmith.formats.roles import is_quantizable, layer_of
from ggufsmith.formats.source import Layout, LazyTensor
from ggufsmith.kernels.codec import transcode
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.runtime.model import Model

_LARGE = 1 << 18  # weights. Smaller tensors take too little time to be worth an error.

# A type that only the core has (kernels/cpu/coarse.h): six bits and one scale for 256 weights, after a
# Hadamard rotation. Its products have less error than Q5_K's, and need no sub-scales.
COARSE = BlockType("COARSE", id=1000, size=256, bytes=260)


def _rounded(tensor: LazyTensor, type: BlockType, threads: int) -> LazyTensor:
    """The tensor in that type. Its rows are rounded when they are read."""

    def read(start: int, stop: int) -> Bytes:
        layout = Layout((stop - start, tensor.columns), type)
        blocks = np.empty((layout.rows, layout.row_bytes), np.uint8)

        def round_tile(rows: tuple[int, int]) -> None:
            first, end = rows
            blocks[first:end], _ = transcode(tensor.read(start + first, start + end), tensor.type, type)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(round_tile, layout.tiles()))
        return blocks

    return LazyTensor(tensor.shape, type, read)


def coarse_tensors(model: Model, *types: BlockType) -> dict[str, LazyTensor]:
    """Each large matrix of the layers, in the first of the types that fits it.

    There are none unless the CPU core multiplies in integers, which is three to five times as fast as
    in floats.
    """
    if not (isinstance(model.ops, CpuOps) and model.ops.round_activations):
        return {}
    coarse = {}
    for name, tensor in model.source.tensors.items():
        is_matrix = layer_of(name) is not None and is_quantizable(name, tensor.shape)
        fitting = [type for type in types if tensor.columns % type.size == 0]
        if is_matrix and fitting and tensor.weights >= _LARGE and not tensor.type.quantized:
            coarse[name] = _rounded(tensor, fitting[0], model.ops.encoder.threads)
    return coarse
