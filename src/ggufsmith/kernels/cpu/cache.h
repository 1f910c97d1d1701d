// Rounds keys and values to the type of their cache.

// A value that is not finite gives a scale that is not, so it cannot vanish in the cache.
GS_FN unsigned float_to_half(float x) { return x - x == 0 ? half_bits(splat(x))[0] : 0x7e00; }

#include "../blocks/cache.h"

// Nor does a value that is too large for half precision saturate.
GS_FN void cache_halves(const float* x, int64_t count, unsigned char* out) {
    for (int64_t i = 0; i < count; i += LANES) {
        const vf value = load(x + i, count - i);
        const vi bits = half_bits(value), beyond = value == value ? (bits & 0x8000) | 0x7c00 : splat_int(0x7e00);
        const vh narrow = __builtin_convertvector(magnitude(value) < 65520.0f ? bits : beyond, vh);
        if (i + LANES <= count) __builtin_memcpy(out + 2 * i, &narrow, sizeof narrow);
        else __builtin_memcpy(out + 2 * i, &narrow, 2 * (count - i));
    }
}

void cache_blocks(int type, const float* x, int64_t count, unsigned char* out) {
    if (type == F16) return cache_halves(x, count, out);
    if (type == F32) return (void)__builtin_memcpy(out, x, 4 * count);
    for (int64_t i = 0; i < count; i += 32, out += row_bytes(type, 32))
        type == 8 ? cache_block(Q8_0(), x + i, out) : cache_block(Q4_0(), x + i, out);
}
