// The dense algebra of error feedback. Every sum runs in order of depth within one lane, so the
// results have the same bits on every instruction set and thread count, which no BLAS promises.

constexpr int64_t PRODUCT_DEPTH = 256, PRODUCT_ROWS = 264, PRODUCT_STRIDE = spaced_stride(PRODUCT_DEPTH);

// Adds the sums to c, as far as it has `rows` and `columns`.
template <int T>
GS_FN void add_tile(const vf (&sum)[T][STRIP], int64_t rows, int64_t columns, float* c, int64_t stride) {
    GS_UNROLL(12)
    for (int t = 0; t < T; t++) {
        GS_UNROLL(2)
        for (int r = 0; r < STRIP; r++) {
            float* at = c + t * stride + r * LANES;
            const int64_t count = columns - r * LANES;
            if (t < rows && count > 0) store(at, load(at, count) + sum[t][r], count);
        }
    }
}

// Copies some of a, times the factor, to out [rows in whole tiles][PRODUCT_STRIDE].
void pack_product_rows(const Products& p, int64_t top, int64_t rows, int64_t from, int64_t depth, bool in_pairs, float* out) {
    const float* a = p.a + from * p.a_depth_stride + top * p.a_row_stride;
    copy_matrix(a, p.a_row_stride, p.a_depth_stride, rows, depth, out, PRODUCT_STRIDE);
    const vf factor = splat(p.factor);
    for (int64_t row = 0; row < cdiv(rows, FLOAT_TILE) * FLOAT_TILE; row++) {
        float* x = out + row * PRODUCT_STRIDE;
        for (int64_t k = 0; k < depth; k += LANES) store(x + k, row < rows ? load(x + k, depth - k) * factor : vf{});
        if (p.round_operands) round_to_bfloats(x, depth, in_pairs, x);
    }
}

// Copies a strip of b's columns to panel [depth, or its pairs][STRIP].
void pack_product_panel(const Products& p, const float* b, int64_t columns, int64_t depth, bool in_pairs, vf* panel) {
    const int64_t stride = p.b_stride;
    const bool rounds = p.round_operands;
    auto value = [=](int64_t k, int r) {
        const vf x = k < depth && r * LANES < columns ? load(b + k * stride + r * LANES, columns - r * LANES) : vf{};
        return rounds ? round_to_bfloat(x) : x;
    };
    for (int64_t k = 0; k < depth; k += 1 + in_pairs)
        for (int r = 0; r < STRIP; r++) *panel++ = in_pairs ? pairs_of(value(k, r), value(k + 1, r)) : value(k, r);
}

template <MultiplyAdd Add>
GS_APART void add_panel_products(const float* a, const vf* panel, int64_t depth, int64_t rows, int64_t columns, float* c, int64_t stride) {
    for (int t = 0; t < FLOAT_TILE; t++) fetch_strip_row(c + t * stride);
    vf sum[FLOAT_TILE][STRIP] = {};
    accumulate<Add>(panel, depth, [=](int t, int64_t k) { return a[t * PRODUCT_STRIDE + k]; }, sum);
    add_tile(sum, rows, columns, c, stride);
}

void add_product_block(const Products& p, int64_t top, int64_t rows, int64_t left, int64_t right) {
    vf* panel = (vf*)scratch(Scratch::task, 4 * (PRODUCT_DEPTH * HEIGHT + PRODUCT_ROWS * PRODUCT_STRIDE));
    float* packed = (float*)(panel + PRODUCT_DEPTH * STRIP);
    const bool in_pairs = p.round_operands && has_pair_products();
    const auto add = in_pairs ? add_panel_products<add_pair> : add_panel_products<fma>;
    for (int64_t from = 0; from < p.depth; from += PRODUCT_DEPTH) {
        const int64_t depth = least(PRODUCT_DEPTH, p.depth - from);
        const int64_t fetched_per_tile = cdiv(depth, cdiv(rows, FLOAT_TILE));
        pack_product_rows(p, top, rows, from, depth, in_pairs, packed);
        for (int64_t column = left; column < right; column += HEIGHT) {
            const float* b = p.b + from * p.b_stride + column;
            const float* next = column + HEIGHT < right ? b + HEIGHT : b + depth * p.b_stride + left - column;
            pack_product_panel(p, b, right - column, depth, in_pairs, panel);
            const int64_t wanted_rows = p.upper ? least(rows, column + HEIGHT - top) : rows;
            for (int64_t row = 0; row < wanted_rows; row += FLOAT_TILE) {
                for (int64_t k = 0; k < fetched_per_tile; k++, next += p.b_stride) fetch_strip_row(next);
                add(packed + row * PRODUCT_STRIDE, panel, in_pairs ? cdiv(depth, 2) : depth, rows - row, right - column,
                    p.c + (top + row) * p.c_stride + column, p.c_stride);
            }
        }
    }
}

void add_products(Pool& pool, const Products& p) {
    const int64_t bands = cdiv(p.rows, PRODUCT_ROWS), wanted = cdiv(4 * thread_count(pool), bands);
    const int64_t width = least(1024, 128 * cdiv(p.columns, 128 * wanted)), across = cdiv(p.columns, width);
    parallel(pool, bands * across, [&](int64_t task) {
        const int64_t top = task / across * PRODUCT_ROWS, left = task % across * width, right = least(left + width, p.columns);
        if (!p.upper || top < right) add_product_block(p, top, least(PRODUCT_ROWS, p.rows - top), p.upper && top > left ? top : left, right);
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
