"""The table of tensor types."""

import math
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from ggufsmith.base.errors import OptionError, nearest


@dataclass(frozen=True)
class BlockType:
    """`size` weights in `bytes` bytes. A float type is a block of one."""

    name: str
    id: int
    size: int
    bytes: int

    @property
    def quantized(self) -> bool:
        return self.size > 1

    @property
    def alignment(self) -> int:
        """Of every block in an aligned buffer. A wider load faults on a GPU."""
        return math.gcd(self.bytes, 16)

    def row_bytes(self, columns: int) -> int:
        return columns // self.size * self.bytes

    def __str__(self) -> str:
        return self.name


TYPES: dict[str, BlockType] = {}


def _type(name: str) -> BlockType:
    known = GGMLQuantizationType[name]
    TYPES[name] = BlockType(name, int(known), *GGML_QUANT_SIZES[known])
    return TYPES[name]


F32, F16, BF16 = map(_type, ("F32", "F16", "BF16"))
Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, Q1_0 = map(_type, ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q1_0"))
Q6_K, Q5_K, Q4_K, Q3_K, Q2_K = map(_type, ("Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"))
IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS = map(_type, ("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"))
IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S = map(_type, ("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"))
TQ2_0, TQ1_0, MXFP4 = map(_type, ("TQ2_0", "TQ1_0", "MXFP4"))

CACHE_TYPES = F16, F32, Q8_0, Q4_0
# Tables of numbers that a file may hold. They are only ever copied.
OPAQUE = tuple(
    BlockType(name, int(GGMLQuantizationType[name]), *GGML_QUANT_SIZES[GGMLQuantizationType[name]])
    for name in ("I8", "I16", "I32", "I64", "F64")
)
TYPES_BY_ID = {type.id: type for type in (*TYPES.values(), *OPAQUE)}
_LARGEST_HALF = 65504


def refuse_clipping(name: str, type: BlockType, peak: float) -> None:
    """The other types have half-precision values or scales."""
    if _LARGEST_HALF < peak < math.inf and type not in (F32, BF16, MXFP4):
        raise OptionError(
            f"{name} has values up to {peak:.3g}, which {type} would clip",
            f"Keep it in BF16: `convert --type bf16`, or `quantize --tensor-type {name}=BF16`.",
        )


def block_type(name: str) -> BlockType:
    try:
        return TYPES[name.strip().upper()]
    except KeyError:
        raise OptionError(f"there is no tensor type {name!r}", nearest(name, TYPES)) from None
