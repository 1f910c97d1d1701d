"""A GGUF's NVFP4 and F8_E4M3 tensors as ordinary floats, with the scales that are stored beside them."""

from dataclasses import replace
from functools import partial

import numpy as np

from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.formats.blocks import BF16, F32, MINIFLOATS, NVFP4, BlockType
from ggufsmith.formats.minifloats import E4M3
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import LazyTensor, WeightSource
from ggufsmith.kernels.codec import decode


def _values(rows: Bytes, type: BlockType) -> Floats:
    """NVFP4 or F8_E4M3 rows as floats: [rows, columns]."""
    if type != NVFP4:
        return np.asarray(E4M3[rows])
    values = decode(rows, type)
    sub_scales = rows.reshape(-1, type.bytes)[:, :4].ravel()
    values.reshape(-1, type.sub_block)[sub_scales & 127 == 127] = np.nan  # which the decoder hides
    return values


def _read(tensor: LazyTensor, scales: LazyTensor | None, type: BlockType, start: int, stop: int) -> Bytes:
    values = _values(tensor.read(start, stop), tensor.type)
    if scales:
        factors = decode(scales.read_all(), scales.type).ravel()
        values *= factors[np.arange(start, stop) * len(factors) // tensor.rows, None]
    if type == F32:
        return values.view(np.uint8)
    return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16).view(np.uint8)  # a NaN stays one


def widened_tensor(tensor: LazyTensor, scales: LazyTensor | None, type: BlockType) -> LazyTensor:
    """A tensor times its matrices' `scales`, in F32 or BF16."""
    return LazyTensor(tensor.shape, type, partial(_read, tensor, scales, type))


def widened_model(source: WeightSource, *, wide: bool) -> WeightSource:
    """The model with those tensors upcast to float32 if `wide`, and else to BF16.

    BF16 holds every code exactly, and rounds only its product with a tensor's scale.
    """
    tensors = dict(source.tensors)
    type = F32 if wide else BF16
    for name, tensor in source.tensors.items():
        if tensor.type not in MINIFLOATS:
            continue
        stem = name.removesuffix(".weight")
        tensors.pop(f"{stem}.input_scale", None)
        scales = tensors.get(f"{stem}.scale")
        # Gemma 4's experts have learned scales under the same name.
        is_learned = stem.endswith(Role.EXPERT_DOWN) and Role.ROUTER_SCALE.tensor(layer_of(name)) in tensors
        folded = scales and not is_learned and scales.weights in (1, tensor.matrices)
        scales = tensors.pop(f"{stem}.scale") if folded else None
        tensors[name] = widened_tensor(tensor, scales, type)
    return replace(source, tensors=tensors)
