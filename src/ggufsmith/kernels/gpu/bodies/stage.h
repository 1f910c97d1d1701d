// Prepares the activations of a matmul, a block for each token and eight values to a thread. Unless
// RUN is 0, they are rounded to int8 in runs of that many, exactly as cpu/matmul_int8.h does it.

GS_FN void load_eight(GS_GLOBAL const float* row, int first, int columns, GS_LOCAL float* x) {
    UNROLL for (int i = 0; i < 8; i++) x[i] = first + i < columns ? row[first + i] : 0.0f;
}

// Returns the step between codes.
GS_FN float round_eight(GS_LOCAL const float* x, GS_LOCAL int* code, int lane) {
    float amax = 0;
    UNROLL for (int i = 0; i < 8; i++) amax = larger_size(amax, x[i]);
    amax = across_lanes<Amax, RUN / 8>(amax, lane);
    const float inverse = amax > 1e-30f ? 127 / amax : 0.0f;
    UNROLL for (int i = 0; i < 8; i++) code[i] = nearest_even(x[i] * inverse);
    const float step = RUN == 32 ? half_to_float(float_to_half(vmin(amax / 127, 65504.0f))) : amax / 127;
    return as_int(amax) < 0x7f800000 ? step : as_float(0x7fc00000);  // a value that is not finite must spoil the result
}

// For the tiled kernel: halves, padded with zeros. A token whose amax is not from 2^-4 to 2^15 is scaled
// by a power of two that brings it near 2^10, so no finite value overflows. `factors` undoes that.
KERNEL(stage_halves, IN(float) in, OUT(uint4) out, OUT(float) factors, INT columns, INT padded) {
    SHARED_MEMORY(Partials, partials);
    GS_GLOBAL const float* row = in + Offset(BLOCK_X) * columns;
    float amax = 0;
    for (int i = THREAD; i < columns; i += THREADS) amax = larger_size(amax, row[i]);
    const int of_amax = as_int(across_block<Amax>(amax, partials, THREAD)) >> 23;  // exponents are biased by 127
    const int exponent = of_amax >= 127 - 4 && of_amax < 127 + 15 ? 127 : vmax(of_amax - 10, 1);
    const float inverse = as_float((254 - exponent) << 23);
    if (THREAD == 0) factors[BLOCK_X] = as_float(exponent << 23);

    for (int start = 256 * WARP; start < padded; start += 256 * WARPS) {
        const int first = start + 8 * LANE;
        float x[8];
        load_eight(row, first, columns, x);
        if (RUN != 0) {
            int code[8];
            const float step = round_eight(x, code, LANE);
            UNROLL for (int i = 0; i < 8; i++) x[i] = step * float(code[i]);
        }
        UNROLL for (int i = 0; i < 8; i++) x[i] *= inverse;
        const uint4 halves = {two_halves(x[0], x[1]), two_halves(x[2], x[3]), two_halves(x[4], x[5]), two_halves(x[6], x[7])};
        if (first < padded) out[(Offset(BLOCK_X) * padded + first) / 8] = halves;
    }
}

// For the matrix-vector kernel: twelve words for each 32 values. They are the codes, the step, the
// sum of each 16 rounded values, and padding. Blocks along y share a token.
KERNEL(stage_codes, IN(float) in, OUT(int) out, INT columns) {
    const int first = 8 * (BLOCK_Y * THREADS + THREAD), quarter = LANE % 4;
    float x[8];
    int code[8], words[2] = {0, 0}, sum = 0;
    load_eight(in + Offset(BLOCK_X) * columns, first, columns, x);
    const float step = round_eight(x, code, LANE);
    UNROLL for (int i = 0; i < 8; i++) words[i / 4] |= int(unsigned(code[i] & 255) << (i % 4 * 8)), sum += code[i];
    sum += shuffle(sum, LANE ^ 1);
    if (first >= columns) return;
    GS_GLOBAL int* group = out + (Offset(BLOCK_X) * columns + first) / 32 * 12;
    group[2 * quarter] = words[0], group[2 * quarter + 1] = words[1];
    group[8 + quarter] = as_int(quarter == 0 ? step : quarter < 3 ? step * float(sum) : 0.0f);
}
