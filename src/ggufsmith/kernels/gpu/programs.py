"""The variants of each kernel, and how much of a device each takes."""

from functools import cache

from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.codebooks import codebook
from ggufsmith.kernels.gpu.device import Limits, Program

# Rows of weights and tokens in a block of the tiled matmul, smallest first.
MATMUL_TILES = (64, 32), (64, 128), (128, 256)
# Warps in a block of attention, and strips of 16 queries for each warp.
ATTENTION_TILES = (1, 1), (4, 1), (4, 2)


def padded(total: int, size: int) -> int:
    return cdiv(total, size) * size


def _program(body: str, threads: int, shared: int = 0, **constants: int | str) -> Program:
    return Program(body, threads, shared, tuple(constants.items()))


def _reading(type: BlockType, body: str, threads: int, shared: int = 0, **constants: int) -> Program:
    facts = ("TYPE", type.name), ("QUANTIZED", int(type.quantized)), ("ALIGNMENT", type.alignment)
    return Program(body, threads, shared, (*facts, *constants.items()))


ROWS = _program("rows", 128, 4 * 128)
SCAN = _program("scan", 64)
MERGE = _program("merge", 128, 16 + 4 * 128)


@cache
def dequantize(type: BlockType) -> Program:
    return _reading(type, "dequantize", 128, 128 * 9 * 16)


@cache
def store(type: BlockType) -> Program:
    return _reading(type, "store", 64)


@cache
def encode(type: BlockType) -> Program:
    return _reading(type, "encode", 64)


@cache
def feedback(type: BlockType) -> Program:
    return _reading(type, "feedback", 32, 1280 + 21 * type.size, ENTRIES=len(codebook(type)))


@cache
def stage(run: int) -> Program:
    return _program("stage", 128, 16, RUN=run)


@cache
def matvec(type: BlockType, tokens: int, rounded: bool) -> Program:
    return _reading(type, "matvec", 64, ROWS=4, TOKENS=tokens, ROUNDED=int(rounded))


@cache
def matmul(type: BlockType, limits: Limits, rows: int, tokens: int) -> Program:
    shared = 4 * (rows + tokens) * (64 + limits.padding) + rows // 16 * limits.scratch
    return _reading(type, "matmul", 2 * rows, padded(shared, 32), TOKENS=tokens, PADDING=limits.padding)


def two_strips_fit(limits: Limits, key_size: int, extras: bool) -> bool:
    """Whether a warp's registers hold two strips of queries. Tiles must need no scratch memory."""
    return limits.scratch < 1024 and key_size <= 128 and not extras


@cache
def attention(
    type: BlockType, limits: Limits, key_size: int, value_size: int, warps: int, strips: int, extras: bool
) -> Program:
    panel = min(128, padded(max(key_size, value_size), 16))

    def shared(keys: int) -> int:
        return padded(4 * keys * (panel + limits.padding) + warps * limits.scratch, 32)

    # 64 keys at a time, where the registers and the shared memory allow it.
    roomy = (warps, strips) == (4, 1) and key_size <= 256 and shared(64) <= limits.shared
    keys = 64 if roomy else 32
    return _reading(
        type,
        "attention",
        32 * warps,
        shared(keys),
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        STRIPS=strips,
        KEYS=keys,
        PANEL=panel,
        PADDING=limits.padding,
        EXTRAS=int(extras),
    )
