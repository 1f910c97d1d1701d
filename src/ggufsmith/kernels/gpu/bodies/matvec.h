// Matmul for a few tokens, straight from the stored weights. A block takes ROWS rows and TOKENS
// tokens, and its threads take the groups of columns in turn. With experts, TOKENS is 1.
#include "stored.h"

#if ROUNDED
#define INPUT_WORDS 3  // as stage_codes writes them

GS_FN void add_products(GS_LOCAL const Held* held, GS_GLOBAL const uint4* x, GS_LOCAL float* sums) {
    const uint4 front = x[0], back = x[1], rest = x[2];
    UNROLL for (int r = 0; r < ROWS; r++) {
        GS_LOCAL const Held& w = held[r];
        const int first = dot4(w.word[0], front.x, dot4(w.word[1], front.y, dot4(w.word[2], front.z, dot4(w.word[3], front.w, 0))));
        const int second = dot4(w.word[4], back.x, dot4(w.word[5], back.y, dot4(w.word[6], back.z, dot4(w.word[7], back.w, 0))));
        sums[r] = fused(w.d * as_float(int(rest.x)), float(first * w.scale[0] + second * w.scale[1]), sums[r]);
        if (TYPE::has_min != 0)
            sums[r] = fused(-w.dmin, fused(float(w.min[0]), as_float(int(rest.y)), float(w.min[1]) * as_float(int(rest.z))), sums[r]);
    }
}
#else
#define INPUT_WORDS 8  // plain floats

GS_FN void add_products(GS_LOCAL const Held* held, GS_GLOBAL const uint4* x, GS_LOCAL float* sums) {
    UNROLL for (int i = 0; i < 8; i++) {
        const uint4 words = x[i];
        const unsigned bits[4] = {words.x, words.y, words.z, words.w};
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int k = 0; k < 4; k++) sums[r] = fused(value_of(held[r], 4 * i + k), as_float(int(bits[k])), sums[r]);
    }
}
#endif

struct Shared { float of_warp[WARPS][TOKENS * ROWS]; };

KERNEL(matvec, IN(unsigned char) weights, IN(signed char) codebook, IN(uint4) x, IN(Offset) offsets, IN(Offset) sources,
       OUT(float) out, INT rows, INT columns, INT count, INT experts, INT gathered) {
    SHARED_MEMORY(Shared, shared);
    const int first_row = BLOCK_X * ROWS, first = BLOCK_Y * TOKENS, groups = columns / 32;
    int expert = 0;  // the last one whose tokens start at or before this one, by bisection
    for (int beyond = experts; beyond - expert > 1;) {
        const int middle = (expert + beyond) / 2;
        if (offsets[middle] <= first) expert = middle;
        else beyond = middle;
    }

    Bytes row[ROWS];
    GS_GLOBAL const uint4* input[TOKENS];
    float sums[TOKENS][ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) row[r] = weights + (Offset(expert) * rows + vmin(first_row + r, rows - 1)) * row_bytes(columns);
    UNROLL for (int t = 0; t < TOKENS; t++) {
        const int token = vmin(first + t, count - 1);
        input[t] = x + (gathered ? sources[token] : Offset(token)) * groups * INPUT_WORDS;
        UNROLL for (int r = 0; r < ROWS; r++) sums[t][r] = 0;
    }

    for (int group = THREAD; group < groups; group += THREADS) {
        Held held[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) fetch(row[r], group, codebook, held[r]);
        UNROLL for (int t = 0; t < TOKENS; t++) add_products(held, input[t] + group * INPUT_WORDS, sums[t]);
    }

    UNROLL for (int t = 0; t < TOKENS; t++)
        UNROLL for (int r = 0; r < ROWS; r++) {
            const float sum = across_lanes<Total, 32>(sums[t][r], LANE);
            if (LANE == 0) shared.of_warp[WARP][t * ROWS + r] = sum;
        }
    barrier();
    const int token = first + THREAD / ROWS, output = first_row + THREAD % ROWS;
    if (THREAD >= TOKENS * ROWS || token >= count || output >= rows) return;
    float sum = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) sum += shared.of_warp[warp][THREAD];
    out[Offset(token) * rows + output] = sum;
}
