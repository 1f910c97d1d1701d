// Copies x [sequences, tokens, heads, size] into a cache of TYPE, a block for each token.
#include "stored.h"
#include "../../blocks/cache.h"

KERNEL(store, IN(float) x, OUT(unsigned char) cache, INT tokens, INT heads, INT size, INT capacity, INT start) {
    const int unit = QUANTIZED ? 32 : 1;
    for (int at = THREAD * unit; at < heads * size; at += THREADS * unit) {
        GS_GLOBAL const float* from = x + Offset(BLOCK_X) * heads * size + at;
        const Offset cell = (Offset(BLOCK_X / tokens) * heads + at / size) * capacity + start + BLOCK_X % tokens;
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
}
