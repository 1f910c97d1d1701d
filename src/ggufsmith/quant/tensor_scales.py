"""NVFP4's second-level scale: a float for each matrix or expert, in a `.scale` tensor beside the weight.

The smallest E4M3 scale is 2^-9, and the weights of real models want scales near or below that. So a matrix is
divided by a power of two before it is rounded, and llama.cpp multiplies its products by the same.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from ggufsmith.arch.registry import family_of_gguf
from ggufsmith.arch.tensor_scales import takes_scale
from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import UnsupportedError
from ggufsmith.formats.blocks import F32, NVFP4
from ggufsmith.formats.gguf_writer import TensorRows
from ggufsmith.formats.plan import Plan, is_rounded
from ggufsmith.formats.source import Layout, LazyTensor, WeightSource
from ggufsmith.kernels.codec import amax

# A scaled matrix's amax is between 2^8 and 2^9. NVFP4 reaches 2,688, which leaves room for error feedback and
# rotation. Sub-blocks that are 2,700 times smaller than the amax still get scales of full precision.
_AMAX_EXPONENT = 9
_LEAST_EXPONENT = -100  # so that a scale's reciprocal is finite

_Map = Callable[[Callable[[tuple[int, int]], float], Iterable[tuple[int, int]]], Iterable[float]]


def scale_name(name: str) -> str:
    return f"{name.removesuffix('.weight')}.scale"


def scalable_tensors(source: WeightSource) -> set[str]:
    """The matrices that may be rounded to NVFP4, since every build of llama.cpp applies their scales."""
    with suppress(UnsupportedError):
        blueprint = family_of_gguf(source.metadata).check(source)
        return {
            name
            for name in blueprint.slots
            if takes_scale(blueprint, name)
            and scale_name(name) not in source.tensors
            and f"{name.removesuffix('.weight')}.bias" not in source.tensors
        }
    return set()


def is_scaled(source: WeightSource, plan: Plan, name: str) -> bool:
    """Whether rounding gives a tensor a scale."""
    return plan.tensors[name].type == NVFP4 and is_rounded(source, plan, name)


def with_scales(source: WeightSource, plan: Plan) -> dict[str, Layout]:
    """The plan's tensors, each followed by the scale that rounding gives it, if any."""
    tensors: dict[str, Layout] = {}
    for name, choice in plan.tensors.items():
        tensors[name] = choice
        if is_scaled(source, plan, name):
            tensors[scale_name(name)] = Layout((choice.matrices,), F32)
    return tensors


def scales_for(amaxes: Floats) -> Floats:
    """The scales of matrices with those amaxes. A power of two divides weights exactly, on any device.

    Whoever rounds the weights refuses those that are not finite.
    """
    _, exponents = np.frexp(np.nan_to_num(amaxes))
    return np.asarray(np.ldexp(1.0, np.maximum(exponents - _AMAX_EXPONENT, _LEAST_EXPONENT)), np.float32)


def measure_scales(tensor: LazyTensor, map_tiles: _Map = map) -> Floats:
    """Each matrix's scale: [matrices]. `map_tiles` may take the tiles side by side."""

    def tile_amax(rows: tuple[int, int]) -> float:
        return amax(tensor.read(*rows), tensor.type)

    by_tile = np.fromiter(map_tiles(tile_amax, tensor.tiles()), np.float32)
    return scales_for(by_tile.reshape(tensor.matrices, -1).max(1))


def scale_rows(name: str, scales: Floats) -> TensorRows:
    """The whole scale tensor of the weight of that name.

    It is written before the weight, so that a stopped run never has a weight without its scale.
    """
    return TensorRows(scale_name(name), 0, scales[None].view(np.uint8))
