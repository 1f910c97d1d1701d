// Products of BF16 values, summed in float32. AVX512-BF16 does two in one instruction, and gives the bits of two
// FMAs, except that it flushes denormals. None can arise while every operand is zero or at least LEAST_BFLOAT.

constexpr float LEAST_BFLOAT = 0x1p-50f;

// The nearest BF16 value, or zero for one below LEAST_BFLOAT.
GS_FN vf round_to_bfloat(vf x) {
    const vu bits = (vu)x;
    const vf rounded = (vf)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
    const vf unrounded = x == x ? splat(0) : splat(__builtin_nanf(""));
    return magnitude(x) >= LEAST_BFLOAT ? rounded : unrounded;
}

// A pair is two BF16 values in a word. The first is in the high half, which the instruction multiplies first.
GS_FN vf first_of(vf pairs) { return (vf)((vu)pairs & 0xffff0000); }
GS_FN vf second_of(vf pairs) { return (vf)((vu)pairs << 16); }
GS_FN vf pairs_of(vf first, vf second) { return (vf)((vu)first | (vu)second >> 16); }

// Rounds `count` values to BF16, as floats or as pairs. `out` may be x, and is written in whole vectors.
GS_FN void round_to_bfloats(const float* x, int64_t count, bool as_pairs, float* out) {
    typedef unsigned long long Wide __attribute__((vector_size(4 * LANES)));
    typedef unsigned Narrow __attribute__((vector_size(2 * LANES)));
    for (int64_t i = 0; i < count; i += LANES) {
        const vf rounded = round_to_bfloat(load(x + i, count - i));
        if (as_pairs) {
            const Narrow pairs = __builtin_convertvector((Wide)rounded | (Wide)rounded >> 48, Narrow);
            __builtin_memcpy(out + i / 2, &pairs, sizeof pairs);
        } else {
            store(out + i, rounded);
        }
    }
}

// Whether to multiply pairs. That is twice as fast as FMA on Zen 4. Intel's processors have not been timed, and keep to FMA.
GS_FN bool has_pair_products() {
#if defined(GS_AVX512) && defined(__AVX512F__)
    return is_zen() && processor().has_avx512_bf16;
#else
    return false;
#endif
}

// sum + the products of the pairs' first values + those of their second values, for any BF16 operands.
GS_FN vf add_pair_by_fma(vf a, vf b, vf sum) { return fma(second_of(a), second_of(b), fma(first_of(a), first_of(b), sum)); }

// The same, for operands that `round_to_bfloat` would not change. It needs `has_pair_products()`.
GS_FN vf add_pair(vf a, vf b, vf sum) {
#if defined(GS_AVX512) && defined(__AVX512F__)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // an intrinsic would need a build of its own
    return sum;
#else
    return add_pair_by_fma(a, b, sum);
#endif
}
