"""Which cases run: the brief ones, all of them, or those that are large enough to time."""

from ggufsmith.formats import blocks as t
from ggufsmith.formats.blocks import CACHE_TYPES, TYPES, BlockType
from ggufsmith.kernels.suite.attention import OPTIONS, attend, attention, store
from ggufsmith.kernels.suite.case import Case
from ggufsmith.kernels.suite.rows import scan, small_ops
from ggufsmith.kernels.suite.weights import dequant, encode, feedback, matmul

HEAD_SIZES = (*((size, size) for size in (64, 80, 96, 112, 128, 256)), (576, 512))


def _width(type: BlockType, blocks: int) -> int:
    return blocks * (type.size if type.quantized else 91)


def applies(case: Case, backend: str) -> bool:
    """The CPU's encoders are the reference, and Metal has none."""
    return case.op not in ("encode", "feedback") or backend == "cuda"


def brief() -> list[Case]:
    """Each type is read in each way, and each kernel runs."""
    return [
        *(dequant(type, 5, _width(type, 3), picked=7) for type in TYPES.values()),
        *(
            matmul(type, tokens, 45, _width(type, 3), rounding=True)
            for type in TYPES.values()
            for tokens in (1, 23)
        ),
        *(matmul(t.Q4_K, tokens, 131, 256, rounding=True) for tokens in (131, 260)),
        matmul(t.Q4_K, 7, 13, 1280, rounding=False),
        matmul(t.Q4_K, 30, 70, 256, rounding=True, counts=(37, 0, 1, 12)),
        *(store(type, 3, 5, 96) for type in CACHE_TYPES),
        attention(t.F16, 51, 0, (4, 2), (64, 64)),
        attention(t.F16, 260, 3, (1, 1), (128, 128), "window", "sinks"),
        attention(t.F16, 1, 700, (8, 2), (128, 128), "sinks"),
        attention(t.Q8_0, 19, 140, (6, 2), (96, 96), "masks", "softcap", "alibi"),
        attention(t.Q4_0, 40, 90, (2, 1), (64, 64), "window"),
        attend(t.F16, 1, (4, 2), 64, (1, 101), (0, 0)),
        *small_ops(9, 301),
        scan(19, 1, 70, 1, 16, kind="mamba1"),
        scan(70, 2, 4, 11, 9, kind="delta"),
        encode(t.Q4_K, 7, 512, weighted=True),
        encode(t.IQ2_S, 7, 512, weighted=True),
        feedback(t.Q4_K, 5),
    ]


def thorough() -> list[Case]:
    """The rest: odd sizes and each option, on a few types."""
    return [
        *(dequant(type, 3, _width(type, 70)) for type in (t.BF16, t.MXFP4, t.Q6_K)),
        *(
            matmul(type, tokens, rows, _width(type, blocks), rounding=rounding)
            for type, rounding in ((t.F16, False), (t.Q5_1, True), (t.Q4_K, True), (t.Q4_K, False))
            for tokens, rows, blocks in ((1, 1, 1), (8, 9, 37), (9, 1, 1), (131, 67, 2), (300, 131, 1))
        ),
        *(matmul(t.BF16, 11, 5, 64, rounding=False, spread=spread) for spread in (1e-12, 1e12)),
        *(
            matmul(type, tokens, 70, 256, rounding=True, counts=counts)
            for type in (t.BF16, t.IQ4_NL)
            for tokens, counts in (
                (2, (0, 2, 0, 1, 3)),
                (3, (1, 0, 2)),
                (70, (0, 33, 32, 5, 0)),
                (9, (130, 99)),
            )
        ),
        matmul(t.Q4_K, 5, 530, 256, rounding=True, counts=(7, 0, 1, 12)),
        *(store(type, 2, 3, 13) for type in (t.F16, t.F32)),
        *(attention(t.F16, 35, 40, (2, 1), sizes) for sizes in HEAD_SIZES),
        *(
            attention(type, tokens, start, heads, sizes)
            for type in (t.F16, t.F32)
            for tokens, start, heads, sizes in ((1, 0, (1, 1), (2, 2)), (19, 40, (5, 5), (22, 13)))
        ),
        *(attention(type, 1, 300, (16, 1), (576, 512)) for type in (t.F16, t.Q8_0, t.Q4_0)),
        *(
            attention(t.F16, tokens, start, (6, 2), (64, 64), *options)
            for tokens, start in ((2, 600), (150, 70))
            for options in (*((option,) for option in OPTIONS), OPTIONS, ("window", "bidirectional"))
        ),
        attend(t.Q8_0, 21, (2, 1), 64, (1, 30), (0, 7)),
        attend(t.Q4_0, 2, (3, 3), 32, (1, 47)),
        attend(t.F32, 3, (2, 2), 22, (0, 5), (1, 5)),
        *(feedback(type, 35) for type in (t.Q4_0, t.IQ3_S)),
        scan(130, 2, 6, 8, 32, kind="mamba2"),
        *(scan(1, 1, 1, 1, 1, kind=kind) for kind in ("mamba1", "delta")),
        *small_ops(1, 1),
        *small_ops(3, 5001),
        *(encode(type, 5, 256, weighted=False) for type in (t.Q6_K, t.IQ4_XS, t.IQ3_XXS, t.IQ1_M)),
    ]


def matrix() -> list[Case]:
    """Every encoder, every type against every shape of matmul, and every cache against every head."""
    return [
        *(encode(type, 9, 256, weighted=type.id % 2 == 0) for type in TYPES.values() if type.quantized),
        *(feedback(type, 3) for type in TYPES.values() if type.quantized),
        *(
            matmul(type, tokens, rows, _width(type, 2), rounding=rounding)
            for type in TYPES.values()
            for tokens, rows in ((1, 3), (5, 11), (17, 65), (129, 66), (257, 129))
            for rounding in {False, type.quantized}
        ),
        *(
            attention(type, tokens, 270, (3, 1), sizes, *options)
            for type in CACHE_TYPES
            for sizes in HEAD_SIZES
            if sizes[0] % type.size == 0
            for tokens in (1, 45)
            for options in ((), OPTIONS)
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
