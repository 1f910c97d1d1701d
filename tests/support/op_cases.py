"""The cases of the op suite that only tests run."""

from ggufsmith.formats import blocks as t
from ggufsmith.formats.blocks import CACHE_TYPES, TYPES
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.attention import OPTIONS, attend, attention, store
from ggufsmith.kernels.suite.rows import scan, small_ops
from ggufsmith.kernels.suite.selections import odd_width
from ggufsmith.kernels.suite.weights import dequant, encode, feedback, matmul

HEAD_SIZES = (*((size, size) for size in (64, 80, 96, 112, 128, 256)), (576, 512))


def thorough():
    """Odd sizes and each option, on a few types."""
    return [
        *(dequant(type, 3, odd_width(type, 70)) for type in (t.BF16, t.MXFP4, t.Q6_K)),
        *(
            matmul(type, tokens, rows, odd_width(type, blocks), rounding=rounding)
            for type, rounding in ((t.F16, False), (t.Q5_1, True), (t.Q4_K, True), (t.Q4_K, False))
            for tokens, rows, blocks in ((1, 1, 1), (8, 9, 37), (9, 1, 1), (131, 67, 2), (300, 131, 1))
        ),
        *(matmul(t.BF16, 11, 5, 64, rounding=False, spread=spread) for spread in (1e-12, 1e12)),
        *(
            matmul(type, tokens, 70, 256, rounding=True, counts=counts)
            for type in (t.F32, t.F16, t.BF16, t.IQ4_NL)
            for tokens, counts in (
                (2, (0, 2, 0, 1, 3)),
                (3, (1, 0, 2)),
                (70, (0, 33, 32, 5, 0)),
                (9, (130, 99)),
            )
        ),
        matmul(t.BF16, 29, 45, 91, rounding=False, counts=(37, 0, 12)),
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


def matrix():
    """Every encoder, every type against every shape of matmul, and every cache against every head."""
    return [
        *(encode(type, 9, 256, weighted=type.id % 2 == 0) for type in TYPES.values() if type.quantized),
        *(feedback(type, 3) for type in TYPES.values() if type.quantized),
        *(
            matmul(type, tokens, rows, odd_width(type, 2), rounding=rounding)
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


BRIEF = selections.brief()
COVERING = BRIEF + thorough()
EVERY_CASE = COVERING + matrix()


def assert_close(case, ops):
    result = case.result(ops)
    assert case.error(result) <= case.allowed(ops)
    return result
