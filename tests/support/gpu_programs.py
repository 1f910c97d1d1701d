"""Every variant of the GPU kernels that the launchers can choose, for the head sizes of known models."""

from itertools import product

from ggufsmith.formats.blocks import CACHE_TYPES, TYPES
from ggufsmith.kernels.gpu import programs
from support.op_cases import HEAD_SIZES


def every_program(limits, encoders):
    found = [
        programs.ROWS,
        programs.WIDE_ROWS,
        programs.SCAN,
        programs.MERGE,
        *map(programs.stage, (0, 32, 256)),
        *map(programs.store, CACHE_TYPES),
    ]
    for type in (type for type in TYPES.values() if type.quantized):
        found.append(programs.dequantize(type))
        found += [programs.encode(type), programs.feedback(type)] if encoders else []
        matvecs = product((1, 4), (False, True), programs.MATVEC_THREADS)
        found += [programs.matvec(type, *choice) for choice in matvecs]
        found += [programs.matmul(type, limits, *tile) for tile in programs.MATMUL_TILES]
    for type, sizes, tile, extras in product(
        CACHE_TYPES, HEAD_SIZES, programs.ATTENTION_TILES, (False, True)
    ):
        if sizes[0] % type.size == 0 and (tile[1] == 1 or programs.two_strips_fit(limits, sizes[0], extras)):
            found.append(programs.attention(type, limits, *sizes, *tile, extras))
    return [program for program in found if program.shared <= limits.shared]


def label(program):
    return "-".join([program.body, str(program.threads), *(str(value) for _, value in program.constants)])
