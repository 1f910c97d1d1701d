// Copies x [sequences, tokens, heads, size] into a cache of TYPE, a token for each block along x.
// A thread takes one value, or one quantized block.
// If `scattered`, each sequence has its own slot and start, and one whose start is -1 is left out.
#include "stored.h"
#include "../../blocks/cache.h"

KERNEL(store, IN(float) x, IN(Offset) slots, IN(Offset) starts, OUT(unsigned char) cache, INT tokens, INT heads, INT size, INT capacity,
       INT common_start, INT scattered) {
    const int unit = QUANTIZED ? 32 : 1, sequence = BLOCK_X / tokens;
    const int start = scattered ? int(starts[sequence]) : common_start;
    const Offset slot = scattered ? slots[sequence] : Offset(sequence);
    const int at = (BLOCK_Y * THREADS + THREAD) * unit;
    if (start < 0 || at >= heads * size) return;
    GS_GLOBAL const float* from = x + Offset(BLOCK_X) * heads * size + at;
    const Offset cell = (slot * heads + at / size) * capacity + start + BLOCK_X % tokens;
    GS_GLOBAL unsigned char* to = cache + cell * row_bytes(size) + row_bytes(at % size);
#if QUANTIZED
    float values[32];
    UNROLL for (int i = 0; i < 32; i++) values[i] = from[i];
    cache_block(TYPE(), values, to);
#elif TYPE == F16
    *(GS_GLOBAL Half*)to = Half(float_to_half(*from));
#else
    *(GS_GLOBAL float*)to = *from;
#endif
}
