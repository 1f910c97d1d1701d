// The dense algebra of error feedback. Every sum runs in order of depth within one lane, so the
// results have the same bits on every instruction set and thread count, which no BLAS promises.

constexpr int64_t PRODUCT_DEPTH = 256, PRODUCT_ROWS = 192;

void add_product_tile(const Products& p, int64_t top, int64_t left, int64_t right) {
    constexpr int T = FLOAT_TILE, WIDTH = STRIP * LANES;
    vf* panel = (vf*)scratch(Scratch::task, PRODUCT_DEPTH * (WIDTH + PRODUCT_ROWS) * sizeof(float));
    float* packed = (float*)(panel + PRODUCT_DEPTH * STRIP);  // [tile][depth][T]
    const int64_t rows = least(PRODUCT_ROWS, p.rows - top);
    for (int64_t from = 0; from < p.depth; from += PRODUCT_DEPTH) {
        const int64_t depth = least(PRODUCT_DEPTH, p.depth - from);
        for (int64_t row = 0; row < rows; row += T)
            for (int64_t k = 0; k < depth; k++) {
                const float* a = p.a + (from + k) * p.a_depth_stride + (top + row) * p.a_row_stride;
                float* to = packed + row * depth + k * T;
                if (p.a_row_stride == 1 && row + T <= rows) for (int t = 0; t < T; t++) to[t] = a[t] * p.factor;
                else for (int t = 0; t < T; t++) to[t] = row + t < rows ? a[t * p.a_row_stride] * p.factor : 0;
            }
        for (int64_t column = left; column < right; column += WIDTH) {
            for (int64_t k = 0; k < depth; k++) {
                const float* b = p.b + (from + k) * p.b_stride + column;
                __builtin_prefetch(b + WIDTH, 0, 2), __builtin_prefetch(b + 2 * WIDTH - 1, 0, 2);
                for (int r = 0; r < STRIP; r++) panel[k * STRIP + r] = column + r * LANES < right ? load(b + r * LANES, right - column - r * LANES) : vf{};
            }
            for (int64_t row = 0; row < rows; row += T) {
                const float* a = packed + row * depth;
                float* c = p.c + (top + row) * p.c_stride + column;
                for (int t = 0; t < T; t++) __builtin_prefetch(c + t * p.c_stride), __builtin_prefetch(c + t * p.c_stride + WIDTH - 1);
                vf sum[T][STRIP] = {};
                accumulate(panel, depth, [&](int t, int64_t k) { return a[k * T + t]; }, sum);
                GS_UNROLL(12)
                for (int t = 0; t < T; t++) {
                    GS_UNROLL(2)
                    for (int r = 0; r < STRIP; r++) {
                        float* at = c + t * p.c_stride + r * LANES;
                        const int64_t count = right - column - r * LANES;
                        if (row + t < rows && count > 0) store(at, load(at, count) + sum[t][r], count);
                    }
                }
            }
        }
    }
}

void add_products(Pool& pool, const Products& p) {
    const int64_t bands = cdiv(p.rows, PRODUCT_ROWS), wanted = cdiv(4 * thread_count(pool), bands);
    const int64_t width = least(1024, 128 * cdiv(p.columns, 128 * wanted)), across = cdiv(p.columns, width);
    parallel(pool, bands * across, [&](int64_t task) {
        const int64_t top = task / across * PRODUCT_ROWS, left = task % across * width, right = least(left + width, p.columns);
        if (!p.upper || top < right) add_product_tile(p, top, p.upper && top > left ? top : left, right);
    });
}

GS_FN void subtract_scaled(float* to, const float* from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store(to + i, fma(load(from + i, count - i), splat(-factor), load(to + i, count - i)), count - i);
}

// Cholesky's factor R of the upper triangle of `r`, in place, and the transpose of R's inverse: the
// same elimination, applied to the identity. False if a pivot is not clearly positive.
bool factor_block(float* r, int64_t size, float* lower) {
    for (int64_t i = 0; i < size; i++)
        for (int64_t j = 0; j < size; j++) lower[i * size + j] = i == j, r[i * size + j] = j < i ? 0 : r[i * size + j];
    for (int64_t i = 0; i < size; i++) {
        float *row = r + i * size, *undone = lower + i * size;
        if (!(row[i] > 1e-30f && row[i] < INFINITE)) return false;
        const float inverse = 1 / __builtin_sqrtf(row[i]);
        for (int64_t j = 0; j < size; j++) row[j] *= inverse, undone[j] *= inverse;
        for (int64_t below = i + 1; below < size; below++) {
            subtract_scaled(r + below * size + below, row + below, row[below], size - below);
            subtract_scaled(lower + below * size, undone, row[below], i + 1);
        }
    }
    return true;
}
