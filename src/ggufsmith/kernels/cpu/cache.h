// Fills a quantized KV cache.

// A value that is not finite gives a scale that is not, so it cannot vanish in the cache.
GS_FN unsigned float_to_half(float x) { return x - x == 0 ? half_bits(splat(x))[0] : 0x7e00; }

#include "../blocks/cache.h"

void cache_blocks(int type, const float* x, int64_t count, unsigned char* out) {
    for (int64_t i = 0; i < count; i += 32, out += row_bytes(type, 32))
        type == 8 ? cache_block(Q8_0(), x + i, out) : cache_block(Q4_0(), x + i, out);
}
