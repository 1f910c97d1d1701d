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

// A byte is a base-3 fraction of up to five digits: 32 bytes hold weights 0..159, 16 more hold
// 160..239, and the last four hold the rest.
struct TQ1_0 {
    GS_FACTS(256, 54, 32, -1, 1, 0)
    static GS_FN void digits(Bytes p, int count, int place, GS_LOCAL signed char* code) {
        int power = 1;
        for (int i = 0; i < place; i++) power *= 3;
        for (int i = 0; i < count; i++) code[i] = ((p[i] * power & 255) * 3 >> 8) - 1;
    }
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b + 52));
        if (g < 5) return digits(b, 32, g, out.code);
        digits(b + 32, 16, 2 * (g - 5), out.code);
        if (g < 7) return digits(b + 32, 16, 2 * (g - 5) + 1, out.code + 16);
        for (int place = 0; place < 4; place++) digits(b + 48, 4, place, out.code + 16 + 4 * place);
    }
};

struct TQ2_0 {
    GS_FACTS(256, 66, 32, -1, 2, 0)
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b + 64));
        for (int i = 0; i < 8; i++) out.word[i] = less(plane(b + g / 4 * 32, i, g % 4 * 2, 3), 1);
    }
};
