// Each format's encoder: its search (encoders.h), and `pack`, which is the inverse of its unpack. `out` holds one
// byte in each element, of which only the low eight bits count.

GS_FN void put16(vi* out, vi value) { out[0] = value, out[1] = value >> 8; }
GS_FN void put_half(vi* out, vf value) { put16(out, half_bits(value)); }

// Takes `Bits` bits of each code, from bit `from` up. Each run of `Run` bytes holds 8 / Bits runs
// of `Run` codes, the first in its lowest bits.
template <int Bits, int Run>
GS_FN void put_planes(vi* out, const vi* code, int count, int from = 0) {
    constexpr int per_byte = 8 / Bits;
    for (int run = 0; run < count / (Run * per_byte); run++)
        for (int i = 0; i < Run; i++) {
            vi byte = {};
            for (int k = 0; k < per_byte; k++)
                byte |= (code[(run * per_byte + k) * Run + i] >> from & ((1 << Bits) - 1)) << (k * Bits);
            out[run * Run + i] = byte;
        }
}

// `count` fields of `Bits` bits in a row, from every `stride`-th value.
template <int Bits>
GS_FN vi fields(const vi* value, int count, int stride = 1, int from = 0) {
    vi word = {};
    for (int k = 0; k < count; k++) word |= (value[k * stride] >> from & ((1 << Bits) - 1)) << (k * Bits);
    return word;
}

template <int N>
struct Stored {
    vi value[N];
    GS_FN Stored(const vf* scale, int bias, int shift = 0) {
        for (int s = 0; s < N; s++) value[s] = (to_int(scale[s]) + bias) >> shift;
    }
};

GS_SYMMETRIC(Q4_0, 32, (Integers<-8, 7>), (-6.8f, -10.8f, 12), (6.2f, 7.4f, 3), 0, 0)
template <class B> GS_FN void pack(Q4_0, const B& b, vi* out) {
    put_half(out, b.d);
    put_planes<4, 16>(out + 2, b.code, 32);
}

GS_SYMMETRIC(IQ4_NL, 32, (UnevenLevels), (-100, -145, 9), (100, 135, 6), 0, 0)
template <class B> GS_FN void pack(IQ4_NL, const B& b, vi* out) { pack(Q4_0(), b, out); }

GS_AFFINE(Q4_1, (-0.8f, 0.9f, 4), 0, 0)
template <class B> GS_FN void pack(Q4_1, const B& b, vi* out) {
    put_half(out, b.d);
    put_half(out + 2, -b.dmin);
    put_planes<4, 16>(out + 4, b.code, 32);
}

GS_SYMMETRIC(Q5_0, 32, (Integers<-16, 15>), (-12.4f, -17.9f, 12), (14.2f, 15.4f, 3), 0, 0)
template <class B> GS_FN void pack(Q5_0, const B& b, vi* out) {
    put_half(out, b.d);
    put_planes<1, 1>(out + 2, b.code, 32, 4);
    put_planes<4, 16>(out + 6, b.code, 32);
}

GS_AFFINE(Q5_1, (-1.2f, 0.6f, 4), 0, 0)
template <class B> GS_FN void pack(Q5_1, const B& b, vi* out) {
    put_half(out, b.d);
    put_half(out + 2, -b.dmin);
    put_planes<1, 1>(out + 4, b.code, 32, 4);
    put_planes<4, 16>(out + 8, b.code, 32);
}

GS_SYMMETRIC(Q8_0, 32, (Integers<-127, 127, 0>), (0, 0, 0), (127, 125, 3), 0, 0)
template <class B> GS_FN void pack(Q8_0, const B& b, vi* out) {
    put_half(out, b.d);
    put_planes<8, 32>(out + 2, b.code, 32);
}

GS_SYMMETRIC(Q1_0, 128, (Signs), (0, 0, 0), (1, 1, 1), 0, 0)
template <class B> GS_FN void pack(Q1_0, const B& b, vi* out) {
    put_half(out, b.d);
    put_planes<1, 1>(out + 2, b.code, 128);
}

GS_SYMMETRIC(Q2_0, 64, (Integers<-1, 2>), (-1.6f, -3.0f, 3), (1, 3.8f, 9), 0, 0)
template <class B> GS_FN void pack(Q2_0, const B& b, vi* out) {
    put_half(out, b.d);
    put_planes<2, 1>(out + 2, b.code, 64);
}

template <> struct EncoderFor<MXFP4> { typedef Mxfp4Encoder Type; };
template <class B> GS_FN void pack(MXFP4, const B& b, vi* out) {
    out[0] = (as_int(b.d) >> 23) + 1;
    put_planes<4, 16>(out + 1, b.code, 32);
}

template <> struct EncoderFor<NVFP4> { typedef Nvfp4Encoder Type; };
template <class B> GS_FN void pack(NVFP4, const B& b, vi* out) {
    for (int s = 0; s < 4; s++) out[s] = Nvfp4Encoder::e4m3_of(b.scale[s]);
    put_planes<4, 8>(out + 4, b.code, 64);
}

// Base-3 digits as a fraction of 256, rounded up so that truncation reads them back.
GS_FN void put_trits(vi* out, const vi* code, int run, int digits) {
    for (int i = 0; i < run; i++) {
        vi number = {};
        for (int k = 0; k < 5; k++) number = number * 3 + (k < digits ? code[k * run + i] : splat_int(0));
        out[i] = (number * 256 + 242) / 243;
    }
}

GS_SYMMETRIC(TQ1_0, 256, (Integers<-1, 1>), (0, 0, 0), (1, 3.5f, 6), 0, 0)
template <class B> GS_FN void pack(TQ1_0, const B& b, vi* out) {
    put_trits(out, b.code, 32, 5);
    put_trits(out + 32, b.code + 160, 16, 5);
    put_trits(out + 48, b.code + 240, 4, 4);
    put_half(out + 52, b.d);
}

GS_SYMMETRIC(TQ2_0, 256, (Integers<-1, 1>), (0, 0, 0), (1, 3.5f, 6), 0, 0)
template <class B> GS_FN void pack(TQ2_0, const B& b, vi* out) {
    put_planes<2, 32>(out, b.code, 256);
    put_half(out + 64, b.d);
}

GS_AFFINE(Q2_K, (-0.2f, 1.0f, 3), 15, 2)
template <class B> GS_FN void pack(Q2_K, const B& b, vi* out) {
    for (int s = 0; s < 16; s++) out[s] = to_int(b.scale[s]) | to_int(b.min[s]) << 4;
    put_planes<2, 32>(out + 16, b.code, 256);
    put_half(out + 80, b.d);
    put_half(out + 82, b.dmin);
}

GS_SYMMETRIC(Q3_K, 16, (Integers<-4, 3>), (-3.0f, -6.6f, 12), (2.4f, 4.0f, 3), 32, 2)
template <class B> GS_FN void pack(Q3_K, const B& b, vi* out) {
    Stored<16> scales(b.scale, 32);
    put_planes<1, 32>(out, b.code, 256, 2);
    put_planes<2, 32>(out + 32, b.code, 256);
    put_planes<4, 8>(out + 96, scales.value, 16);
    put_planes<2, 4>(out + 104, scales.value, 16, 4);
    put_half(out + 108, b.d);
}

template <class B> GS_FN void pack_scales_and_mins(const B& b, vi* out) {
    Stored<8> scales(b.scale, 0), mins(b.min, 0);
    put_half(out, b.d);
    put_half(out + 2, b.dmin);
    for (int s = 0; s < 4; s++) {
        out[4 + s] = scales.value[s] | scales.value[s + 4] >> 4 << 6;
        out[8 + s] = mins.value[s] | mins.value[s + 4] >> 4 << 6;
        out[12 + s] = (scales.value[s + 4] & 15) | mins.value[s + 4] << 4;
    }
}

GS_AFFINE(Q4_K, (-0.75f, 0.6f, 3), 63, 2)
template <class B> GS_FN void pack(Q4_K, const B& b, vi* out) {
    pack_scales_and_mins(b, out);
    put_planes<4, 32>(out + 16, b.code, 256);
}

GS_AFFINE(Q5_K, (-0.8f, 0.6f, 3), 63, 2)
template <class B> GS_FN void pack(Q5_K, const B& b, vi* out) {
    pack_scales_and_mins(b, out);
    put_planes<1, 32>(out + 16, b.code, 256, 4);
    put_planes<4, 32>(out + 48, b.code, 256);
}

GS_SYMMETRIC(Q6_K, 16, (Integers<-32, 31>), (-25.5f, -33.1f, 12), (0, 0, 0), 128, 2)
template <class B> GS_FN void pack(Q6_K, const B& b, vi* out) {
    put_planes<4, 64>(out, b.code, 256);
    put_planes<2, 32>(out + 128, b.code, 256, 4);
    for (int s = 0; s < 16; s++) out[192 + s] = to_int(b.scale[s]);
    put_half(out + 208, b.d);
}

GS_SYMMETRIC(IQ4_XS, 32, (UnevenLevels), (-105, -145, 6), (102, 126, 3), 32, 2)
template <class B> GS_FN void pack(IQ4_XS, const B& b, vi* out) {
    Stored<8> scales(b.scale, 32);
    put_half(out, b.d);
    put_planes<2, 1>(out + 2, scales.value, 8, 4);
    put_planes<4, 1>(out + 4, scales.value, 8);
    put_planes<4, 16>(out + 8, b.code, 256);
}

// The low byte of the entry of each `dims` columns.
GS_FN void put_entries(vi* out, const vi* code, int columns, int dims) {
    for (int k = 0; k < columns / dims; k++) out[k] = code[k * dims];
}

// Four runs of seven signs and a sub-scale, for 32 columns.
GS_FN void put_signs_and_scale(vi* out, const vi* negative, vf scale) {
    vi signs = {};
    for (int k = 0; k < 4; k++) signs |= fields<1>(negative + 8 * k, 7) << (7 * k);
    put16(out, signs);
    put16(out + 2, signs >> 16 | to_int(scale) >> 1 << 12);
}

GS_GRID(IQ2_XXS, (SignedRounder<8, 3, true>), 8, 26, 0.5f, 15, 3)
template <class B> GS_FN void pack(IQ2_XXS, const B& b, vi* out) {
    put_half(out, b.d);
    for (int g = 0; g < 8; g++) {
        put_entries(out + 2 + 8 * g, b.code + 32 * g, 32, 8);
        put_signs_and_scale(out + 6 + 8 * g, b.negative + 32 * g, b.scale[g]);
    }
}

GS_GRID(IQ2_XS, (SignedRounder<8, 3, true>), 8, 25.5f, 0.5f, 15, 3)
template <class B> GS_FN void pack(IQ2_XS, const B& b, vi* out) {
    put_half(out, b.d);
    for (int k = 0; k < 32; k++) put16(out + 2 + 2 * k, b.code[8 * k] | fields<1>(b.negative + 8 * k, 7) << 9);
    put_planes<4, 1>(out + 66, Stored<16>(b.scale, 0, 1).value, 16);
}

GS_GRID(IQ2_S, (SignedRounder<8, 3, false>), 8, 25.5f, 0.5f, 15, 3)
template <class B> GS_FN void pack(IQ2_S, const B& b, vi* out) {
    put_half(out, b.d);
    put_entries(out + 2, b.code, 256, 8);
    put_planes<1, 1>(out + 34, b.negative, 256);
    for (int g = 0; g < 8; g++) out[66 + g] = fields<2>(b.code + 32 * g, 4, 8, 8);
    put_planes<4, 1>(out + 74, Stored<16>(b.scale, 0, 1).value, 16);
}

GS_GRID(IQ3_XXS, (SignedRounder<4, 8, true>), 4, 30, 0.9f, 15, 3)
template <class B> GS_FN void pack(IQ3_XXS, const B& b, vi* out) {
    put_half(out, b.d);
    put_entries(out + 2, b.code, 256, 4);
    for (int g = 0; g < 8; g++) put_signs_and_scale(out + 66 + 4 * g, b.negative + 32 * g, b.scale[g]);
}

GS_GRID(IQ3_S, (SignedRounder<4, 8, false>), 1, 7, 0.9f, 15, 2)
template <class B> GS_FN void pack(IQ3_S, const B& b, vi* out) {
    put_half(out, b.d);
    put_entries(out + 2, b.code, 256, 4);
    for (int g = 0; g < 8; g++) out[66 + g] = fields<1>(b.code + 32 * g, 8, 4, 8);
    put_planes<1, 1>(out + 74, b.negative, 256);
    put_planes<4, 1>(out + 106, Stored<8>(b.scale, 0, 1).value, 8);
}

GS_GRID(IQ1_S, (ShiftedRounder<false>), 1, 1, 0.1f, 7, 2)
template <class B> GS_FN void pack(IQ1_S, const B& b, vi* out) {
    put_half(out, b.d);
    put_entries(out + 2, b.code, 256, 8);
    for (int g = 0; g < 8; g++)
        put16(out + 34 + 2 * g,
              fields<3>(b.code + 32 * g, 4, 8, 8) | to_int(b.scale[g]) >> 1 << 12 | b.negative[32 * g] << 15);
}

GS_GRID(IQ1_M, (ShiftedRounder<true>), 1, 0.93f, 0.3f, 7, 1)
template <class B> GS_FN void pack(IQ1_M, const B& b, vi* out) {
    Stored<16> scales(b.scale, 0, 1);
    vi high[32];
    for (int k = 0; k < 32; k++) high[k] = b.code[8 * k] >> 8 | b.negative[8 * k] << 3;
    put_entries(out, b.code, 256, 8);
    put_planes<4, 1>(out + 32, high, 32);
    for (int k = 0; k < 4; k++)
        put16(out + 48 + 2 * k, fields<3>(scales.value + 4 * k, 4) | (half_bits(b.d) >> 4 * k & 15) << 12);
}
