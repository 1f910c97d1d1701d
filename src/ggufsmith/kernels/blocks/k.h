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
