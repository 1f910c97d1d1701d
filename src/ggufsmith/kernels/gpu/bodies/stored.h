// Reads rows of TYPE, 32 values at a time. A width that is not a multiple of 32 never comes here.

#define F32 1
#define F16 2
#define BF16 3

GS_FN unsigned load32(GS_GLOBAL const unsigned char* p) {
#if ALIGNMENT >= 4
    return *(GS_GLOBAL const unsigned*)p;
#elif ALIGNMENT == 2
    return ((GS_GLOBAL const unsigned short*)p)[0] | unsigned(((GS_GLOBAL const unsigned short*)p)[1]) << 16;
#else
    return p[0] | unsigned(p[1]) << 8 | unsigned(p[2]) << 16 | unsigned(p[3]) << 24;
#endif
}

#if ALIGNMENT >= 8
#define GS_WIDE_RUNS
template <int Count>
GS_FN void load_run(GS_GLOBAL const unsigned char* p, GS_LOCAL unsigned* words) {
    UNROLL for (int i = 0; i < Count; i += ALIGNMENT / 4) {
#if ALIGNMENT == 16
        const uint4 loaded = load_whole((GS_GLOBAL const uint4*)(p + 4 * i));
        words[i + 2] = loaded.z, words[i + 3] = loaded.w;
#else
        const uint2 loaded = load_whole((GS_GLOBAL const uint2*)(p + 4 * i));
#endif
        words[i] = loaded.x, words[i + 1] = loaded.y;
    }
}
#endif

#include "../../blocks/formats.h"

#if QUANTIZED
typedef Group Held;

GS_FN int row_bytes(int columns) { return columns / TYPE::size * TYPE::bytes; }

GS_FN void fetch(Bytes row, unsigned group, Codebook codebook, GS_LOCAL Held& held) {
    const unsigned groups = TYPE::size / 32;
    TYPE::unpack(aligned<ALIGNMENT>(row + group / groups * TYPE::bytes), group % groups, codebook, held);
}

// The same as weight_of. The code becomes a float in the low bits of 2^23, since a GPU converts
// integers at a fraction of the rate at which it adds.
GS_FN float value_of(GS_LOCAL const Held& held, int i) {
    const float code = as_float(int((held.word[i / 4] ^ 0x80808080u) >> (i % 4 * 8) & 255) | 0x4b000000) - 8388736.0f;
    const float step = held.d * float(held.scale[i / 16]);
    return TYPE::has_min != 0 ? fused(step, code, -(held.dmin * float(held.min[i / 16]))) : step * code;
}
#else
#define VALUE_BYTES (TYPE == F32 ? 4 : 2)
struct Held { unsigned word[8 * VALUE_BYTES]; };

GS_FN int row_bytes(int columns) { return columns * VALUE_BYTES; }

GS_FN void fetch(Bytes row, unsigned group, Codebook, GS_LOCAL Held& held) {
    UNROLL for (int i = 0; i < 2 * VALUE_BYTES; i++) {
        const uint4 words = ((GS_GLOBAL const uint4*)row)[group * 2 * VALUE_BYTES + i];
        held.word[4 * i] = words.x, held.word[4 * i + 1] = words.y, held.word[4 * i + 2] = words.z, held.word[4 * i + 3] = words.w;
    }
}

GS_FN float value_of(GS_LOCAL const Held& held, int i) {
    if (TYPE == F32) return as_float(int(held.word[i * VALUE_BYTES / 4]));
    const unsigned bits = held.word[i / 2] >> (i % 2 * 16) & 0xffff;
    return TYPE == F16 ? half_to_float(bits) : as_float(int(bits << 16));
}
#endif

GS_FN unsigned halves_of(GS_LOCAL const Held& held, int i) {
#if TYPE == F16
    return held.word[i / 2];
#else
    return two_halves(value_of(held, i), value_of(held, i + 1));
#endif
}

GS_FN void store_halves(GS_SHARED Half* to, GS_LOCAL const Held& held) {
    UNROLL for (int i = 0; i < 32; i += 8)
        store_words(to + i, halves_of(held, i), halves_of(held, i + 2), halves_of(held, i + 4), halves_of(held, i + 6));
}
