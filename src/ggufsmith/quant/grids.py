"""Finds weights that already lie on the grid of a block type, which then holds them without loss.

Such weights come from quantization-aware training, or from a quantized model that was saved as floats.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.formats.blocks import F32, MXFP4, Q4_0, Q4_1, TQ1_0, TQ2_0, BlockType
from ggufsmith.formats.source import LazyTensor, WeightSource
from ggufsmith.kernels.codec import decode, transcode

TERNARY = TQ2_0, TQ1_0  # which not every backend of llama.cpp can multiply
_GRID_TYPES = Q4_0, MXFP4, Q4_1, *TERNARY  # in order of preference

_SAMPLED_ROWS = 8
_RUN = 32  # weights that are judged together
_MOST_ERROR = 0.01  # relative. Saving as BF16 adds 0.002, and four bits off the grid lose 0.08.
_LEAST_SHARE = 0.9  # of the runs. One huge weight can make a single run look exact.

# For each tensor that is on a grid, the types that hold it, in order of preference.
Grids = Mapping[str, list[BlockType]]


def _sampled_weights(tensor: LazyTensor) -> Floats:
    rows = (2 * np.arange(_SAMPLED_ROWS) + 1) * tensor.rows // (2 * _SAMPLED_ROWS)
    stored = np.concatenate([tensor.read(row, row + 1) for row in rows.tolist()])
    return decode(stored, tensor.type)


def _holds(type: BlockType, weights: Floats) -> bool:
    blocks, _ = transcode(weights.view(np.uint8), F32, type)
    runs = weights.reshape(-1, _RUN).astype(np.float64)
    errors = np.linalg.norm(decode(blocks, type).reshape(runs.shape) - runs, axis=1)
    norms = np.linalg.norm(runs, axis=1)
    return bool((errors < _MOST_ERROR * norms).sum() > _LEAST_SHARE * (norms > 0).sum())


def find_grids(source: WeightSource, names: Iterable[str]) -> Grids:
    """The grids of those tensors, by a few rows of each."""
    grids = {}
    for name in names:
        tensor = source.tensors[name]
        types = [type for type in _GRID_TYPES if tensor.columns % type.size == 0]
        if not types or tensor.type.quantized:
            continue
        weights = _sampled_weights(tensor)
        if not np.isfinite(weights).all():  # the check of all weights will name it
            continue
        if holding := [type for type in types if _holds(type, weights)]:
            grids[name] = holding
    return grids
