// How every block format unpacks. The lists at the end have each one once more.
#include "group.h"

// Formats with one scale for the whole block.

// 32 fifth bits, then the nibbles.
GS_FN unsigned five_bits(Bytes p, int index) { return split_nibbles(p + 4, index) | spread_bits(load32(p), index) << 4; }

struct Q4_0 {
    GS_FACTS(32, 18, 32, -8, 7, 0)
    static GS_FN void unpack(Bytes b, int, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b));
        for (int i = 0; i < 8; i++) out.word[i] = less(split_nibbles(b + 2, i), 8);
    }
};

struct Q4_1 {
    GS_FACTS(32, 20, 32, 0, 15, 1)
    static GS_FN void unpack(Bytes b, int, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b));
        set_mins(out, -load_half(b + 2));
        for (int i = 0; i < 8; i++) out.word[i] = split_nibbles(b + 4, i);
    }
};

struct Q5_0 {
    GS_FACTS(32, 22, 32, -16, 15, 0)
    static GS_FN void unpack(Bytes b, int, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b));
        for (int i = 0; i < 8; i++) out.word[i] = less(five_bits(b + 2, i), 16);
    }
};

struct Q5_1 {
    GS_FACTS(32, 24, 32, 0, 31, 1)
    static GS_FN void unpack(Bytes b, int, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b));
        set_mins(out, -load_half(b + 2));
        for (int i = 0; i < 8; i++) out.word[i] = five_bits(b + 4, i);
    }
};

struct Q8_0 {
    GS_FACTS(32, 34, 32, -128, 127, 0)
    static GS_FN void unpack(Bytes b, int, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b));
        for (int i = 0; i < 8; i++) out.word[i] = load32(b + 2 + 4 * i);
    }
};

struct Q1_0 {
    GS_FACTS(128, 18, 32, -1, 1, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b));
        for (int i = 0; i < 8; i++) out.word[i] = less(2 * spread_bits(load32(b + 2 + 4 * g), i), 1);
    }
};

struct Q2_0 {
    GS_FACTS(64, 18, 32, -1, 2, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b));
        for (int i = 0; i < 8; i++) {
            unsigned four = b[2 + 8 * g + i];
            out.word[i] = less((four | four << 6 | four << 12 | four << 18) & each_byte(3), 1);
        }
    }
};

// A byte is a base-3 fraction of up to five digits: 32 bytes hold weights 0..159, 16 more hold
// 160..239, and the last four hold the rest.
struct TQ1_0 {
    GS_FACTS(256, 54, 32, -1, 1, 0)
    static GS_FN void digits(Bytes p, int count, int digit, GS_LOCAL signed char* code) {
        int power = 1;
        for (int i = 0; i < digit; i++) power *= 3;
        for (int i = 0; i < count; i++) code[i] = ((p[i] * power & 255) * 3 >> 8) - 1;
    }
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b + 52));
        if (g < 5) return digits(b, 32, g, out.code);
        digits(b + 32, 16, 2 * (g - 5), out.code);
        if (g < 7) return digits(b + 32, 16, 2 * (g - 5) + 1, out.code + 16);
        for (int digit = 0; digit < 4; digit++) digits(b + 48, 4, digit, out.code + 16 + 4 * digit);
    }
};

struct TQ2_0 {
    GS_FACTS(256, 66, 32, -1, 2, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b + 64));
        for (int i = 0; i < 8; i++) out.word[i] = less(plane(b + g / 4 * 32, i, g % 4 * 2, 3), 1);
    }
};

// The K formats: 256 weights, with integer sub-scales under one half-precision scale.

struct Q2_K {
    GS_FACTS(256, 84, 16, 0, 3, 1)
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b + 80), b[2 * g] & 15, b[2 * g + 1] & 15);
        set_mins(out, load_half(b + 82), b[2 * g] >> 4, b[2 * g + 1] >> 4);
        for (int i = 0; i < 8; i++) out.word[i] = plane(b + 16 + g / 4 * 32, i, g % 4 * 2, 3);
    }
};

struct Q3_K {
    GS_FACTS(256, 110, 16, -4, 3, 0)
    static GS_FN int sub_scale(Bytes p, int s) {
        return ((p[s % 8] >> (s / 8 * 4) & 15) | (p[8 + s % 4] >> (s / 4 * 2) & 3) << 4) - 32;
    }
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b + 108), sub_scale(b + 96, 2 * g), sub_scale(b + 96, 2 * g + 1));
        Bytes low = b + 32 + g / 4 * 32;
        for (int i = 0; i < 8; i++) out.word[i] = less(plane(low, i, g % 4 * 2, 3) | plane(b, i, g, 1) << 2, 4);
    }
};

// Q4_K and Q5_K start alike: d, dmin, then eight 6-bit scales and minimums in 12 bytes.
GS_FN void unpack_scales_and_mins(Bytes b, int g, GS_LOCAL Group& out) {
    unsigned head[4];
    load_run<4>(b, head);
    unsigned first = head[1] >> (g % 4 * 8), second = head[2] >> (g % 4 * 8), third = head[3] >> (g % 4 * 8);
    int scale = g < 4 ? first & 63 : (third & 15) | (first >> 2 & 48);
    int min = g < 4 ? second & 63 : (third >> 4 & 15) | (second >> 2 & 48);
    set_scales(out, half_to_float(head[0] & 0xffff), scale, scale);
    set_mins(out, half_to_float(head[0] >> 16), min, min);
}

struct Q4_K {
    GS_FACTS(256, 144, 32, 0, 15, 1)
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        unpack_scales_and_mins(b, g, out);
        unsigned low[8];
        load_run<8>(b + 16 + g / 2 * 32, low);
        for (int i = 0; i < 8; i++) out.word[i] = low[i] >> (g % 2 * 4) & each_byte(15);
    }
};

struct Q5_K {
    GS_FACTS(256, 176, 32, 0, 31, 1)
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        unpack_scales_and_mins(b, g, out);
        unsigned low[8], high[8];
        load_run<8>(b + 48 + g / 2 * 32, low);
        load_run<8>(b + 16, high);
        for (int i = 0; i < 8; i++) out.word[i] = (low[i] >> (g % 2 * 4) & each_byte(15)) | (high[i] >> g & each_byte(1)) << 4;
    }
};

struct Q6_K {
    GS_FACTS(256, 210, 16, -32, 31, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b + 208), (signed char)b[192 + 2 * g], (signed char)b[193 + 2 * g]);
        Bytes low = b + g / 4 * 64 + g % 2 * 32, high = b + 128 + g / 4 * 32;
        for (int i = 0; i < 8; i++)
            out.word[i] = less(plane(low, i, g % 4 / 2 * 4, 15) | plane(high, i, g % 4 * 2, 3) << 4, 32);
    }
};

// Formats whose stored codes index a codebook: 16 levels, or a grid of 4- or 8-weight entries.

#ifdef GS_PERMUTES
// With `permute(a, b, selector)`, which selects four of eight bytes by the selector's nibbles.
GS_FN unsigned four_levels(Codebook levels, unsigned nibbles) {
    unsigned below = permute(codebook_word(levels, 0), codebook_word(levels, 1), nibbles & 0x7777);
    unsigned above = permute(codebook_word(levels, 2), codebook_word(levels, 3), nibbles & 0x7777);
    return permute(below, above, 0x3210 | (nibbles >> 1 & 0x4444));
}

GS_FN void look_up_nibbles(Bytes p, Codebook levels, GS_LOCAL Group& out) {
    unsigned stored[4];
    load_run<4>(p, stored);
    for (int i = 0; i < 4; i++) {
        unsigned front = four_levels(levels, stored[i]), back = four_levels(levels, stored[i] >> 16);
        out.word[i] = permute(front, back, 0x6420);
        out.word[i + 4] = permute(front, back, 0x7531);
    }
}
#else
GS_FN void look_up_nibbles(Bytes p, Codebook levels, GS_LOCAL Group& out) {
    for (int i = 0; i < 8; i++) {
        unsigned word = 0;
        for (int k = 0; k < 4; k++) word |= unsigned(Bytes(levels)[p[i % 4 * 4 + k] >> (i / 4 * 4) & 15]) << (8 * k);
        out.word[i] = word;
    }
}
#endif

struct MXFP4 {
    GS_FACTS(32, 17, 32, -12, 12, 0)
    static GS_FN void unpack(Bytes b, int, Codebook levels, GS_LOCAL Group& out) {
        // 2^(e - 128), since the levels are doubled. The two smallest are subnormal.
        union { unsigned bits; float value; } d = {b[0] < 2 ? 0x200000u << b[0] : (b[0] - 1u) << 23};
        set_scales(out, d.value);
        look_up_nibbles(b + 1, levels, out);
    }
};

// Four unsigned E4M3 scales, and then 8 bytes of codes for each: the low nibbles first, and then the high ones.
struct NVFP4 {
    GS_FACTS(64, 36, 16, -12, 12, 0)
    // A scale in steps of E4M3's smallest, 2^-9. llama.cpp reads the NaN as 0.
    static GS_FN int steps(int e4m3) {
        const int exponent = e4m3 >> 3 & 15, mantissa = e4m3 & 7;
        return e4m3 == 127 ? 0 : exponent == 0 ? mantissa : (8 + mantissa) << (exponent - 1);
    }
    static GS_FN void unpack(Bytes b, int g, Codebook levels, GS_LOCAL Group& out) {
        set_scales(out, 1.0f / 1024, steps(b[2 * g]), steps(b[2 * g + 1]));  // half a step, since the levels are doubled
        look_up_nibbles(b + 4 + 16 * g, levels, out);
        // The first sub-block's high nibbles go before the second's low ones.
        for (int i = 2; i < 4; i++) {
            const unsigned low = out.word[i];
            out.word[i] = out.word[i + 2];
            out.word[i + 2] = low;
        }
    }
};

struct IQ4_NL {
    GS_FACTS(32, 18, 32, -127, 113, 0)
    static GS_FN void unpack(Bytes b, int, Codebook levels, GS_LOCAL Group& out) {
        set_scales(out, load_half(b));
        look_up_nibbles(b + 2, levels, out);
    }
};

struct IQ4_XS {
    GS_FACTS(256, 136, 32, -127, 113, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook levels, GS_LOCAL Group& out) {
        int scale = (nibble(b + 4, g) | int(load16(b + 2) >> (2 * g) & 3) << 4) - 32;
        set_scales(out, load_half(b), scale, scale);
        look_up_nibbles(b + 8 + 16 * g, levels, out);
    }
};

// Copies a grid entry of N magnitudes to the group's slot k.
template <int N>
GS_FN void copy_entry(Codebook grid, int entry, int k, GS_LOCAL Group& out) {
    for (int i = 0; i < N / 4; i++) out.word[N / 4 * k + i] = codebook_word(grid, N / 4 * entry + i);
}

// No magnitude is zero, so negating one carries into no other.
GS_FN void apply_signs(unsigned signs, GS_LOCAL Group& out) {
    for (int i = 0; i < 8; i++) out.word[i] = (out.word[i] ^ spread_bits(signs, i) * 255) + spread_bits(signs, i);
}

// Four runs of seven sign bits, each completed by the bit that makes its parity even.
GS_FN unsigned complete_signs(unsigned bits) {
    unsigned spread = (bits & 0x7f) | (bits << 1 & 0x7f00) | (bits << 2 & 0x7f0000) | (bits << 3 & 0x7f000000);
    unsigned parity = spread ^ spread >> 4;
    parity ^= parity >> 2;
    parity ^= parity >> 1;
    return spread | (parity & 0x01010101) << 7;
}

GS_FN void set_odd_scales(GS_LOCAL Group& out, float d, int first, int second) {
    set_scales(out, d, 2 * first + 1, 2 * second + 1);
}

struct IQ2_XXS {
    GS_FACTS(256, 66, 32, -43, 43, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook grid, GS_LOCAL Group& out) {
        Bytes p = b + 2 + 8 * g;
        set_odd_scales(out, load_half(b) * 0.125f, p[7] >> 4, p[7] >> 4);
        for (int k = 0; k < 4; k++) copy_entry<8>(grid, p[k], k, out);
        apply_signs(complete_signs(load32(p + 4)), out);
    }
};

struct IQ2_XS {
    GS_FACTS(256, 74, 16, -43, 43, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook grid, GS_LOCAL Group& out) {
        set_odd_scales(out, load_half(b) * 0.125f, b[66 + g] & 15, b[66 + g] >> 4);
        unsigned signs = 0;
        for (int k = 0; k < 4; k++) {
            unsigned word = load16(b + 2 + 8 * g + 2 * k);
            copy_entry<8>(grid, word & 511, k, out);
            signs |= word >> 9 << (7 * k);
        }
        apply_signs(complete_signs(signs), out);
    }
};

struct IQ2_S {
    GS_FACTS(256, 82, 16, -43, 43, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook grid, GS_LOCAL Group& out) {
        set_odd_scales(out, load_half(b) * 0.125f, b[74 + g] & 15, b[74 + g] >> 4);
        for (int k = 0; k < 4; k++)
            copy_entry<8>(grid, b[2 + 4 * g + k] | (b[66 + g] >> (2 * k) & 3) << 8, k, out);
        apply_signs(load32(b + 34 + 4 * g), out);
    }
};

struct IQ3_XXS {
    GS_FACTS(256, 98, 32, -62, 62, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook grid, GS_LOCAL Group& out) {
        unsigned word = load32(b + 66 + 4 * g);
        set_odd_scales(out, load_half(b) * 0.25f, word >> 28, word >> 28);
        for (int k = 0; k < 8; k++) copy_entry<4>(grid, b[2 + 8 * g + k], k, out);
        apply_signs(complete_signs(word), out);
    }
};

struct IQ3_S {
    GS_FACTS(256, 110, 32, -15, 15, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook grid, GS_LOCAL Group& out) {
        set_odd_scales(out, load_half(b), nibble(b + 106, g), nibble(b + 106, g));
        for (int k = 0; k < 8; k++)
            copy_entry<4>(grid, b[2 + 8 * g + k] | (b[66 + g] >> k & 1) << 8, k, out);
        apply_signs(load32(b + 74 + 4 * g), out);
    }
};

// IQ1's entries of -1, 0 and 1 are shifted by an eighth either way, so its codes count eighths.
GS_FN void copy_shifted_entry(Codebook grid, int entry, bool down, int k, GS_LOCAL Group& out) {
    for (int i = 0; i < 2; i++) {
        unsigned levels = ((codebook_word(grid, 2 * entry + i) & each_byte(3)) + each_byte(1)) & each_byte(3);  // 0, 1, 2
        out.word[2 * k + i] = less(levels << 3, down ? 9 : 7);
    }
}

struct IQ1_S {
    GS_FACTS(256, 50, 32, -9, 9, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook grid, GS_LOCAL Group& out) {
        unsigned word = load16(b + 34 + 2 * g);
        set_odd_scales(out, load_half(b) * 0.125f, word >> 12 & 7, word >> 12 & 7);
        for (int k = 0; k < 4; k++)
            copy_shifted_entry(grid, b[2 + 4 * g + k] | (word >> (3 * k) & 7) << 8, word >> 15 != 0, k, out);
    }
};

struct IQ1_M {
    GS_FACTS(256, 56, 16, -9, 9, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook grid, GS_LOCAL Group& out) {
        unsigned d = b[49] >> 4 | (b[51] & 0xf0) | (b[53] & 0xf0) << 4 | (b[55] & 0xf0) << 8;
        unsigned scales = load16(b + 48 + g / 2 * 2) >> (g % 2 * 6);
        set_odd_scales(out, half_to_float(d) * 0.125f, scales & 7, scales >> 3 & 7);
        for (int k = 0; k < 4; k++) {
            int high = nibble(b + 32, 4 * g + k);
            copy_shifted_entry(grid, b[4 * g + k] | (high & 7) << 8, high >= 8, k, out);
        }
    }
};

// Each with its type number in a GGUF file.
#define GS_FORMATS(X) GS_INT8_FORMATS(X) GS_FLOAT_FORMATS(X)

// Those whose sub-scales are too large for integer sums. They multiply as floats.
#define GS_FLOAT_FORMATS(X) X(NVFP4, 40)

// Those that multiply int8 activations.
#define GS_INT8_FORMATS(X) \
    X(Q4_0, 2) X(Q4_1, 3) X(Q5_0, 6) X(Q5_1, 7) X(Q8_0, 8) \
    X(Q2_K, 10) X(Q3_K, 11) X(Q4_K, 12) X(Q5_K, 13) X(Q6_K, 14) \
    X(IQ2_XXS, 16) X(IQ2_XS, 17) X(IQ3_XXS, 18) X(IQ1_S, 19) X(IQ4_NL, 20) X(IQ3_S, 21) \
    X(IQ2_S, 22) X(IQ4_XS, 23) X(IQ1_M, 29) X(TQ1_0, 34) X(TQ2_0, 35) X(MXFP4, 39) X(Q1_0, 41) \
    X(Q2_0, 42)

// Those with few and uneven codes: how many magnitudes they have, and which. None are given for a codebook of levels.
#define GS_LISTED(X) \
    X(IQ1_S, 3, {1, 7, 9}) X(IQ1_M, 3, {1, 7, 9}) \
    X(IQ2_XXS, 3, {8, 25, 43}) X(IQ2_XS, 3, {8, 25, 43}) X(IQ2_S, 3, {8, 25, 43}) \
    X(IQ3_XXS, 8, {4, 12, 20, 28, 36, 44, 52, 62}) X(IQ3_S, 8, {1, 3, 5, 7, 9, 11, 13, 15}) \
    X(IQ4_NL, 8, {}) X(IQ4_XS, 8, {}) X(MXFP4, 8, {})
