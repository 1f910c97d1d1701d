// Matmul for many tokens, on tiles. A block takes TOKENS tokens of one expert and THREADS / 2 rows.
// It goes 64 columns at a time: while the warps multiply one step, each thread unpacks one group of
// weights for the next, and copies its share of the activations.
#include "stored.h"

#define ROWS (THREADS / 2)
#define STRIDE (64 + PADDING)
#define ROW_TILES (ROWS / 2 / 16)                  // for each warp. Two warps divide the rows,
#define TOKEN_TILES (TOKENS / (WARPS / 2) / 16)    // and the others the tokens.
#define COPIES (TOKENS * 8 / THREADS)

struct alignas(32) Shared {
    Half weights[2][ROWS * STRIDE], tokens[2][TOKENS * STRIDE];
    Scratch scratch[WARPS];
};

GS_FN void copy_tokens(GS_SHARED Half* to, Bytes x, GS_LOCAL const int* source, int padded, int step, int index) {
    UNROLL for (int i = 0; i < COPIES; i++)
        start_copy(to + (i * THREADS + index) / 8 * STRIDE + index % 8 * 8, x + 2 * (Offset(source[i]) * padded + step * 64 + index % 8 * 8));
}

KERNEL(matmul, IN(unsigned char) weights, IN(signed char) codebook, IN(unsigned char) x, IN(float) factors, IN(Offset) offsets,
       IN(Offset) sources, OUT(float) out, INT rows, INT columns, INT count, INT experts, INT gathered) {
    SHARED_MEMORY(Shared, shared);
    // Each expert's tokens start a new tile. The grid may hold more tiles than there are.
    int expert = 0, first = BLOCK_X * TOKENS, end = count;
    if (experts > 0) {
        for (; expert < experts; expert++) {
            const int taken = cdiv(int(offsets[expert + 1] - offsets[expert]), TOKENS) * TOKENS;
            if (first < taken) break;
            first -= taken;
        }
        if (expert == experts) return;
        first += int(offsets[expert]), end = int(offsets[expert + 1]);
    }

    const int steps = cdiv(columns, 64), last_group = columns / 32 - 1, first_row = BLOCK_Y * ROWS;
    const int my_rows = WARP % 2 * ROW_TILES * 16, my_tokens = WARP / 2 * TOKEN_TILES * 16;
    const int offset = THREAD / 2 * STRIDE + THREAD % 2 * 32;
    Bytes row = weights + (Offset(expert) * rows + vmin(first_row + THREAD / 2, rows - 1)) * row_bytes(columns);
    int source[COPIES];
    UNROLL for (int i = 0; i < COPIES; i++) {
        const int token = vmin(first + (i * THREADS + THREAD) / 8, end - 1);
        source[i] = gathered ? int(sources[token]) : token;
    }
    Sums sums[TOKEN_TILES][ROW_TILES];
    UNROLL for (int t = 0; t < TOKEN_TILES; t++)
        UNROLL for (int r = 0; r < ROW_TILES; r++) clear(sums[t][r]);

    // A group past the row's end repeats the last one, and meets activations of zero.
    Held held;
    copy_tokens(shared.tokens[0], x, source, steps * 64, 0, THREAD);
    fetch(row, vmin(THREAD % 2, last_group), codebook, held);
    store_halves(shared.weights[0] + offset, held);
    for (int step = 0; step < steps; step++) {
        const int now = step % 2;
        finish_copies();
        barrier();
        if (step + 1 < steps) copy_tokens(shared.tokens[1 - now], x, source, steps * 64, step + 1, THREAD);
        fetch(row, vmin(2 * step + 2 + THREAD % 2, last_group), codebook, held);
        UNROLL for (int k = 0; k < 64; k += 16) {
            Right<false> right[ROW_TILES];
            UNROLL for (int r = 0; r < ROW_TILES; r++) load_right(right[r], shared.weights[now] + (my_rows + 16 * r) * STRIDE + k, STRIDE, LANE);
            UNROLL for (int t = 0; t < TOKEN_TILES; t++) {
                Left left;
                load_left(left, shared.tokens[now] + (my_tokens + 16 * t) * STRIDE + k, STRIDE, LANE);
                UNROLL for (int r = 0; r < ROW_TILES; r++) multiply(sums[t][r], left, right[r]);
            }
        }
        store_halves(shared.weights[1 - now] + offset, held);
    }

    UNROLL for (int t = 0; t < TOKEN_TILES; t++) {
        int token[2];
        float factor[2];
        UNROLL for (int side = 0; side < 2; side++) {
            token[side] = first + my_tokens + 16 * t + cell_row(LANE, 2 * side);
            factor[side] = token[side] < end ? factors[gathered ? int(sources[token[side]]) : token[side]] : 0.0f;
        }
        UNROLL for (int r = 0; r < ROW_TILES; r++) {
            float cells[8];
            read_cells(sums[t][r], cells, shared.scratch[WARP], LANE);
            UNROLL for (int i = 0; i < 8; i++) {
                const int side = cell_side(i), output = first_row + my_rows + 16 * r + cell_column(LANE, i);
                if (token[side] < end && output < rows) out[Offset(token[side]) * rows + output] = cells[i] * factor[side];
            }
        }
    }
}
