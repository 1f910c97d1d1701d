// Formats whose stored codes index a codebook: 16 levels, or a grid of 4- or 8-weight entries.

#ifdef GS_PERMUTES
// With `permute(a, b, selector)`, which picks four of eight bytes by the selector's nibbles.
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
