// The small operations. kernels/ops.py says what they compute.
// One that sums a row has a block for each row. The others have a block, along y, for each SLICE of a row.

#define EACH_COLUMN(i) for (int i = THREAD; i < columns; i += THREADS)
#define EACH_IN_SLICE(i, step) \
    UNROLL for (int turn = 0, i = BLOCK_Y * SLICE + step * THREAD; turn < SLICE / THREADS / step; turn++, i += step * THREADS) \
        if (i < columns)
#define ROW (Offset(BLOCK_X) * columns)

KERNEL(rms_norm, IN(float) x, IN(float) weight, OUT(float) out, INT columns, REAL epsilon) {
    SHARED_MEMORY(Partials, partials);
    float power = 0;
    EACH_COLUMN(i) power = fused(x[ROW + i], x[ROW + i], power);
    const float inverse = 1 / vsqrt(across_block<Total>(power, partials, THREAD) / float(columns) + epsilon);
    EACH_COLUMN(i) out[ROW + i] = x[ROW + i] * inverse * weight[i];
}

KERNEL(center, IN(float) x, OUT(float) out, INT columns) {
    SHARED_MEMORY(Partials, partials);
    float sum = 0;
    EACH_COLUMN(i) sum += x[ROW + i];
    const float mean = across_block<Total>(sum, partials, THREAD) / float(columns);
    EACH_COLUMN(i) out[ROW + i] = x[ROW + i] - mean;
}

enum { SIGMOID, SILU, GELU, TANH, SOFTPLUS };

// Each activation follows from one exponential. cpu/activations.h explains the series.
KERNEL(activate, IN(float) x, OUT(float) out, INT columns, INT kind) {
    EACH_IN_SLICE(i, 1) {
        const float v = x[ROW + i];
        const float t = kind == GELU ? v * fused(v * v, 0.0713548163f, 1.59576912f) : kind == TANH ? 2 * v : v;
        const float e = two_to((t < 0 ? t : -t) * LOG2_E), sigmoid = (t < 0 ? e : 1.0f) / (1 + e), z = e / (2 + e);
        float series = 0;
        UNROLL for (int odd = 13; odd > 0; odd -= 2) series = fused(series, z * z, 2.0f / float(odd));
        out[ROW + i] = kind == SIGMOID    ? sigmoid
                       : kind == TANH     ? (t < 0 ? e - 1 : 1 - e) / (1 + e)
                       : kind == SOFTPLUS ? fused(series, z, vmax(v, 0.0f))
                                          : v * sigmoid;
    }
}

// A row is one token's heads.
KERNEL(rope, IN(float) x, IN(float) cos_sin, OUT(float) out, INT columns, INT tokens, INT size) {
    EACH_IN_SLICE(i, 2) {
        GS_GLOBAL const float* rotation = cos_sin + Offset(BLOCK_X % tokens) * size + i % size;
        const float even = x[ROW + i], odd = x[ROW + i + 1];
        out[ROW + i] = fused(even, rotation[0], -odd * rotation[1]);
        out[ROW + i + 1] = fused(odd, rotation[0], even * rotation[1]);
    }
}

KERNEL(swiglu, IN(float) gate, IN(float) up, OUT(float) out, INT columns) {
    EACH_IN_SLICE(i, 1) {
        const float g = gate[ROW + i], e = two_to((g < 0 ? g : -g) * LOG2_E);
        out[ROW + i] = (g < 0 ? g * e : g) / (1 + e) * up[ROW + i];
    }
}

KERNEL(softmax, IN(float) x, OUT(float) out, INT columns) {
    SHARED_MEMORY(Partials, partials);
    float top = x[ROW], total = 0;
    EACH_COLUMN(i) top = vmax(top, x[ROW + i]);
    top = across_block<Highest>(top, partials, THREAD);
    EACH_COLUMN(i) total += two_to((x[ROW + i] - top) * LOG2_E);
    const float inverse = 1 / across_block<Total>(total, partials, THREAD);
    EACH_COLUMN(i) out[ROW + i] = two_to((x[ROW + i] - top) * LOG2_E) * inverse;
}

KERNEL(mix, IN(float) x, IN(Offset) indices, IN(float) weights, OUT(float) out, INT columns, INT count) {
    EACH_IN_SLICE(i, 1) {
        float sum = 0;
        for (int k = BLOCK_X * count; k < (BLOCK_X + 1) * count; k++) sum = fused(weights[k], x[indices[k] * columns + i], sum);
        out[ROW + i] = sum;
    }
}

// In place. Most factors are 1, and those rows are not read.
KERNEL(scale_rows_by, OUT(float) x, IN(float) factors, INT columns) {
    const float factor = factors[BLOCK_X];
    if (factor != 1) EACH_COLUMN(i) x[ROW + i] *= factor;
}

KERNEL(cumsum, IN(float) x, OUT(float) out, INT columns) {
    SHARED_MEMORY(Partials, partials);
    float carried = 0;
    for (int first = 0; first < columns; first += THREADS) {
        const int i = first + THREAD;
        float sum = i < columns ? x[ROW + i] : 0.0f;
        UNROLL for (int step = 1; step < 32; step *= 2) {
            const float behind = shuffle(sum, vmax(LANE - step, 0));
            sum += LANE >= step ? behind : 0.0f;
        }
        if (LANE == 31) partials.of_warp[WARP] = sum;
        barrier();
        for (int warp = 0; warp < WARPS; warp++) {
            if (warp == WARP && i < columns) out[ROW + i] = carried + sum;
            carried += partials.of_warp[warp];
        }
        barrier();
    }
}

struct ColumnSums { float of_thread[THREADS]; };

// A block takes 32 columns of the matrix along y, and its warps take the rows in turn.
KERNEL(add_squares, IN(float) x, IN(Offset) offsets, IN(Offset) sources, OUT(float) sums, INT columns, INT count, INT experts, INT gathered) {
    SHARED_MEMORY(ColumnSums, shared);
    const int column = BLOCK_X * 32 + LANE, first = experts ? int(offsets[BLOCK_Y]) : 0, end = experts ? int(offsets[BLOCK_Y + 1]) : count;
    float sum = 0;
    for (int row = first + WARP; row < end && column < columns; row += WARPS) {
        const float value = x[(gathered ? sources[row] : Offset(row)) * columns + column];
        sum = fused(value, value, sum);
    }
    shared.of_thread[THREAD] = sum;
    barrier();
    if (WARP != 0 || column >= columns) return;
    for (int warp = 1; warp < WARPS; warp++) sum += shared.of_thread[32 * warp + LANE];
    sums[Offset(BLOCK_Y) * columns + column] += sum;
}
