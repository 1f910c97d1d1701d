"""The cases that `doctor` runs: the brief ones, and those that are large enough to time."""

from collections.abc import Collection

from ggufsmith.formats import blocks as t
from ggufsmith.formats.blocks import CACHE_TYPES, TYPES, BlockType
from ggufsmith.kernels.operands import Activation
from ggufsmith.kernels.suite.algebra import factor, products
from ggufsmith.kernels.suite.attention import attend, attention, store
from ggufsmith.kernels.suite.backward import backward
from ggufsmith.kernels.suite.case import Case
from ggufsmith.kernels.suite.rows import scan, small_ops
from ggufsmith.kernels.suite.weights import blas_matmul, dequant, dequant_halves, encode, feedback, matmul

# The overrides that a case checks, where its op does not name them.
_OVERRIDES = {
    "dequant": ["dequantize"],
    "matmul": ["multiply"],
    "mix": ["gather_sum"],
    **{activation.name.lower(): ["activate"] for activation in Activation},
}
_COMPOSED = {"attend": ["store", "attention"], "backward": ["multiply", "dequantize", "gather_sum"]}
# The overrides that a race against each library runs.
RACED = {"BLAS": {"multiply", "dequantize"}, "SDPA": {"store", "attention"}}


def odd_width(type: BlockType, blocks: int) -> int:
    return blocks * (type.size if type.quantized else 91)


def applies(case: Case, backend: str) -> bool:
    """Whether a backend runs a case. Only CUDA has encoders besides the CPU's, which are the reference."""
    return case.op not in ("encode", "feedback") or backend == "cuda"


def overrides_behind(failed_ops: Collection[str]) -> list[str]:
    """The overrides that are at fault where the cases of those ops have failed with our kernels."""
    overrides = set()
    for op in failed_ops:
        overrides.update(_OVERRIDES.get(op, [op]))
    # A case that uses several overrides blames them all, unless one of them has failed a case of its own.
    for op, used in _COMPOSED.items():
        if op in failed_ops and not overrides & set(used):
            overrides.update(used)
    return sorted(overrides - _COMPOSED.keys())


def brief() -> list[Case]:
    """Each type is read in each way, and each kernel runs."""
    return [
        *(dequant(type, 5, odd_width(type, 3)) for type in TYPES.values()),
        *(dequant_halves(type, 45, odd_width(type, 3)) for type in TYPES.values() if type.quantized),
        *(
            matmul(type, tokens, 45, odd_width(type, 3), rounding=True)
            for type in TYPES.values()
            for tokens in (1, 23)
        ),
        *(matmul(t.Q4_K, tokens, 131, 256, rounding=True) for tokens in (131, 260)),
        matmul(t.Q4_K, 7, 13, 1280, rounding=False),
        matmul(t.Q4_K, 1, 5, 4352, rounding=True),
        blas_matmul(t.Q4_K, 45, 256),
        matmul(t.Q4_K, 30, 70, 256, rounding=True, counts=(37, 0, 1, 12)),
        *(matmul(t.BF16, 29, 45, 96, rounding=False, counts=counts) for counts in ((37, 0, 12), (1, 0, 2))),
        *(store(type, 3, 5, 96) for type in CACHE_TYPES),
        attention(t.F16, 51, 0, (4, 2), (64, 64)),
        attention(t.F16, 260, 3, (1, 1), (128, 128), "window", "sinks"),
        attention(t.F16, 1, 700, (8, 2), (128, 128), "sinks"),
        attention(t.Q8_0, 19, 140, (6, 2), (96, 96), "masks", "softcap", "alibi"),
        attention(t.Q4_0, 40, 90, (2, 1), (64, 64), "window"),
        attend(t.F16, 1, (4, 2), 64, (1, 101), (0, 0)),
        *small_ops(9, 301),
        *(case for case in small_ops(2, 2100) if case.op == "rms_norm"),
        scan(19, 1, 70, 1, 16, kind="mamba1"),
        scan(70, 2, 4, 11, 9, kind="delta"),
        scan(21, 3, 3, 11, 9, kind="kda"),
        encode(t.Q4_K, 7, 512, weighted=True),
        encode(t.IQ2_S, 7, 512, weighted=True),
        feedback(t.Q4_K, 5),
        products(3, 256, 128),
        factor(3, 256),
        backward(t.BF16),
        backward(t.Q4_K),
    ]


def races() -> list[tuple[str, int, Case]]:
    """The cases in which a library competes with our kernel, each with its count of tokens."""
    counts = 128, 512, 2048
    return [
        *(("BLAS", tokens, matmul(t.Q4_K, tokens, 14336, 4096, rounding=True)) for tokens in counts),
        *(
            ("SDPA", tokens, attention(t.F16, tokens, 0, (32, 8), (128, 128), sequences=4096 // tokens))
            for tokens in counts
        ),
    ]


def timed() -> list[Case]:
    return [
        dequant(t.Q4_K, 2048, 4096),
        *(
            matmul(type, tokens, 4096, 4096, rounding=True)
            for type in (t.F16, t.Q8_0, t.Q4_K, t.IQ4_XS, t.IQ2_S)
            for tokens in (1, 512)
        ),
        attention(t.F16, 512, 0, (32, 8), (128, 128)),
        attention(t.F16, 1, 4095, (32, 8), (128, 128)),
        scan(256, 32, 32, 128, 128, kind="delta"),
        *small_ops(256, 4096),
        *(encode(type, 4096, 4096, weighted=True) for type in (t.Q4_K, t.IQ2_S)),
    ]
