"""The table of tensor types. A row has all that Python knows of one."""

import math
from dataclasses import dataclass
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from ggufsmith.base.errors import OptionError, nearest

_LARGEST_HALF = 65504


@dataclass(frozen=True)
class BlockType:
    """A ggml type, whose block has `size` weights in `bytes` bytes. A float type is a block of one."""

    name: str
    id: int
    size: int
    bytes: int
    scales: tuple[int, ...] = (0,)  # the bytes at which a block has a half-precision scale or minimum
    sub_block: int = 32  # weights that share a sub-scale
    group: int = 1  # weights that share a code, which is then an entry of a grid
    codebook: str = ""  # the type whose levels or grid the gguf package has for it
    substitute: str = "F16"  # of at least its quality, for a width that only 32 divides
    budgets: tuple[int, ...] = ()  # it is a candidate where the largest block that fits is one of these
    decoding: float | None = None  # llama.cpp's time for a weight, beside Q4_K's; None if slow on any backend
    needs_imatrix: bool = False
    clips: bool = True  # values past half precision's range
    ordinary: bool = True  # and not for models that were trained in it
    encoded_per_second: float = 1.5e8  # weights, by one core

    @property
    def quantized(self) -> bool:
        return self.size > 1

    @property
    def bits(self) -> float:
        return 8 * self.bytes / self.size

    @property
    def alignment(self) -> int:
        """The alignment of every block in an aligned buffer. A wider load faults on a GPU."""
        return math.gcd(self.bytes, 16)

    def row_bytes(self, columns: int) -> int:
        return columns // self.size * self.bytes

    def __str__(self) -> str:
        return self.name


TYPES: dict[str, BlockType] = {}


# The id, weights and bytes of those that the gguf package lacks or misstates.
_UNLISTED = {"Q8_1": (9, 32, 36), "Q2_0": (42, 64, 18), "F8_E4M3": (43, 1, 1)}


def _known(name: str, **traits: Any) -> BlockType:
    if name in _UNLISTED:
        return BlockType(name, *_UNLISTED[name], **traits)
    known = GGMLQuantizationType[name]
    return BlockType(name, int(known), *GGML_QUANT_SIZES[known], **traits)


def _row(name: str, **traits: Any) -> BlockType:
    return TYPES.setdefault(name, _known(name, **traits))


def _grid(name: str, **traits: Any) -> BlockType:
    usual = {"substitute": "IQ4_NL", "budgets": (256,), "needs_imatrix": True, "encoded_per_second": 3e7}
    return _row(name, group=8, codebook=name, **usual | traits)


F32 = _row("F32", scales=(), clips=False)
F16 = _row("F16", scales=(), budgets=(256, 64, 32, 1), decoding=3.18)
BF16 = _row("BF16", scales=(), clips=False)
Q8_0 = _row("Q8_0", budgets=(256, 64, 32), decoding=1.87)
Q5_1 = _row("Q5_1", scales=(0, 2), budgets=(64, 32), decoding=1.8)
Q5_0 = _row("Q5_0", budgets=(64, 32), decoding=1.59)
Q4_1 = _row("Q4_1", scales=(0, 2), budgets=(64, 32), decoding=1.59)
Q4_0 = _row("Q4_0", budgets=(64, 32), decoding=1.01)
Q2_0 = _row("Q2_0", substitute="Q4_0", budgets=(64,), ordinary=False)
Q1_0 = _row("Q1_0", ordinary=False)
Q6_K = _row("Q6_K", scales=(208,), sub_block=16, substitute="Q8_0", budgets=(256,), decoding=1.56)
Q5_K = _row("Q5_K", scales=(0, 2), substitute="Q5_1", budgets=(256,), decoding=1.51)
Q4_K = _row("Q4_K", scales=(0, 2), substitute="Q5_0", budgets=(256,), decoding=1)
Q3_K = _row("Q3_K", scales=(108,), sub_block=16, substitute="Q4_0", budgets=(256,), decoding=1.34)
Q2_K = _row("Q2_K", scales=(80, 82), sub_block=16, substitute="Q4_0", budgets=(256,), decoding=0.72)
IQ4_NL = _row("IQ4_NL", codebook="IQ4_NL", budgets=(64, 32), decoding=1.04)
IQ4_XS = _row("IQ4_XS", codebook="IQ4_NL", substitute="IQ4_NL", budgets=(256,), decoding=1.44)
IQ3_S = _grid("IQ3_S", needs_imatrix=False)
IQ3_XXS = _grid("IQ3_XXS")
IQ2_S = _grid("IQ2_S", sub_block=16)
IQ2_XS = _grid("IQ2_XS", sub_block=16)
IQ2_XXS = _grid("IQ2_XXS")
IQ1_M = _grid("IQ1_M", scales=(), sub_block=16)  # its scale is spread over four nibbles
IQ1_S = _grid("IQ1_S")
TQ2_0 = _row("TQ2_0", scales=(64,), substitute="Q4_0", ordinary=False)
TQ1_0 = _row("TQ1_0", scales=(52,), substitute="Q4_0", ordinary=False)
MXFP4 = _row("MXFP4", scales=(), codebook="MXFP4", clips=False, ordinary=False)  # its scale is an exponent
# Its scales are E4M3, and a `.scale` tensor brings a matrix into their range.
NVFP4 = _row(
    "NVFP4", scales=(), sub_block=16, codebook="NVFP4", substitute="IQ4_NL", clips=False, ordinary=False
)

CACHE_TYPES = F16, F32, Q8_0, Q4_0
F8_E4M3 = _known("F8_E4M3")
MINIFLOATS = NVFP4, F8_E4M3  # which are widened as a model is opened
OPAQUE = tuple(map(_known, ("I8", "I16", "I32", "I64", "F64", "Q8_1", "Q8_K")))  # which are only copied
I32 = _known("I32")
TYPES_BY_ID = {type.id: type for type in (*TYPES.values(), F8_E4M3, *OPAQUE)}


def refuse_clipping(name: str, type: BlockType, amax: float) -> None:
    if type.clips and _LARGEST_HALF < amax < math.inf:
        raise OptionError(
            f"{name} has values up to {amax:.3g}, which {type} would clip",
            f"Keep it in BF16: `convert --type bf16`, or `quantize --tensor-type {name}=BF16`.",
        )


def block_type(name: str) -> BlockType:
    try:
        return TYPES[name.strip().upper()]
    except KeyError:
        raise OptionError(f"there is no tensor type {name!r}", nearest(name, TYPES)) from None
