"""The variants of each kernel, and how much of a device each takes."""

from functools import cache

from ggufsmith.base.sizes import cdiv
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.codebooks import codebook
from ggufsmith.kernels.gpu.device import Limits, Program

# Rows of weights and tokens in a block of the tiled matmul, smallest first.
MATMUL_TILES = (64, 32), (64, 128), (128, 256)
# Threads in a block of the matrix-vector kernel, for rows of under 4,096 columns and for wider ones.
MATVEC_THREADS = 32, 128
# Warps in a block of attention, and strips of 16 queries for each warp.
ATTENTION_TILES = (1, 1), (4, 1), (4, 2)


def padded(total: int, size: int) -> int:
    return cdiv(total, size) * size


def _program(body: str, threads: int, shared: int = 0, **constants: int | str) -> Program:
    return Program(body, threads, shared, tuple(constants.items()))


def _reading(type: BlockType, body: str, threads: int, shared: int = 0, **constants: int) -> Program:
    facts = ("TYPE", type.name), ("QUANTIZED", int(type.quantized)), ("ALIGNMENT", type.alignment)
    return Program(body, threads, shared, (*facts, *constants.items()))


ROWS = _program("rows", 128, 4 * 128, SLICE=512)
WIDE_ROWS = _program("rows", 512, 4 * 512, SLICE=1024)
SCAN = _program("scan", 64)
MERGE = _program("merge", 128, 16 + 4 * 128)


def whole_rows(columns: int) -> Program:
    """The variant for sums over rows. Only their width counts, so a row has the same bits in any batch."""
    return WIDE_ROWS if columns >= 2048 else ROWS


@cache
def dequantize(type: BlockType) -> Program:
    return _reading(type, "dequantize", 128, 128 * 9 * 16)


@cache
def store(type: BlockType) -> Program:
    return _reading(type, "store", 128)


def _block_bytes(type: BlockType) -> int:
    """A bound on the shared memory of one block of bodies/warp_block.h."""
    return 96 + 20 * type.size


@cache
def encode(type: BlockType) -> Program:
    """A warp takes 512 weights, so that many threads have a sub-block. A grid's search needs them all."""
    blocks = 1 if type.group > 1 else 512 // type.size
    return _reading(
        type, "encode", 32, blocks * _block_bytes(type), BLOCKS=blocks, ENTRIES=len(codebook(type))
    )


@cache
def feedback(type: BlockType) -> Program:
    return _reading(type, "feedback", 32, 4 * 256 + _block_bytes(type), ENTRIES=len(codebook(type)))


@cache
def stage(run: int) -> Program:
    return _program("stage", 128, 16, RUN=run)


@cache
def matvec(type: BlockType, tokens: int, rounded: bool, threads: int) -> Program:
    rows = 2 if tokens == 1 else 4
    shared = 4 * (threads // 32) * tokens * rows
    return _reading(type, "matvec", threads, shared, ROWS=rows, TOKENS=tokens, ROUNDED=int(rounded))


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
