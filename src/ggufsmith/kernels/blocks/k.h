// The K formats: 256 weights, with integer sub-scales under one half-precision scale.

struct Q2_K : Format<256, 84, 16, 0, 3, true> {
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b + 80), b[2 * g] & 15, b[2 * g + 1] & 15);
        set_mins(out, load_half(b + 82), b[2 * g] >> 4, b[2 * g + 1] >> 4);
        for (int i = 0; i < 8; i++) out.word[i] = plane(b + 16 + g / 4 * 32, i, g % 4 * 2, 3);
    }
};

struct Q3_K : Format<256, 110, 16, -4, 3> {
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
    Bytes p = b + 4 + g % 4;
    int scale = g < 4 ? p[0] & 63 : (p[8] & 15) | (p[0] >> 6) << 4;
    int min = g < 4 ? p[4] & 63 : (p[8] >> 4) | (p[4] >> 6) << 4;
    set_scales(out, load_half(b), scale, scale);
    set_mins(out, load_half(b + 2), min, min);
}

struct Q4_K : Format<256, 144, 32, 0, 15, true> {
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        unpack_scales_and_mins(b, g, out);
        for (int i = 0; i < 8; i++) out.word[i] = plane(b + 16 + g / 2 * 32, i, g % 2 * 4, 15);
    }
};

struct Q5_K : Format<256, 176, 32, 0, 31, true> {
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        unpack_scales_and_mins(b, g, out);
        Bytes low = b + 48 + g / 2 * 32;
        for (int i = 0; i < 8; i++) out.word[i] = plane(low, i, g % 2 * 4, 15) | plane(b + 16, i, g, 1) << 4;
    }
};

struct Q6_K : Format<256, 210, 16, -32, 31> {
    static GS_FN void unpack(Bytes b, int g, Codebook, GS_LOCAL Group& out) {
        set_scales(out, load_half(b + 208), (signed char)b[192 + 2 * g], (signed char)b[193 + 2 * g]);
        Bytes low = b + g / 4 * 64 + g % 2 * 32, high = b + 128 + g / 4 * 32;
        for (int i = 0; i < 8; i++)
            out.word[i] = less(plane(low, i, g % 4 / 2 * 4, 15) | plane(high, i, g % 4 * 2, 3) << 4, 32);
    }
};
