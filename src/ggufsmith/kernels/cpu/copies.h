// Copies and sums of strided matrices, on every thread.

GS_FN int64_t index_at(const int64_t* indices, int64_t i) { return indices ? indices[i] : i; }

// Copies x [rows, columns], of any strides, to rows that are contiguous.
void copy_matrix(const float* x, int64_t row_stride, int64_t column_stride, int64_t rows, int64_t columns, float* out, int64_t out_stride) {
    if (column_stride == 1) {
        for (int64_t i = 0; i < rows; i++) __builtin_memcpy(out + i * out_stride, x + i * row_stride, 4 * columns);
    } else if (row_stride == 1) {
        for (int64_t j = 0; j < columns; j += LANES)
            for (int64_t i = 0; i < rows; i += LANES) {
                vf square[LANES];
                GS_UNROLL(16)
                for (int k = 0; k < LANES; k++) square[k] = load(x + least(j + k, columns - 1) * column_stride + i, rows - i);
                transpose(square);
                for (int k = 0; k < least(LANES, rows - i); k++) store(out + (i + k) * out_stride + j, square[k], columns - j);
            }
    } else {
        for (int64_t i = 0; i < rows; i++)
            for (int64_t j = 0; j < columns; j++) out[i * out_stride + j] = x[i * row_stride + j * column_stride];
    }
}

// For a source whose rows are its contiguous direction, or which has none.
void gather_by_rows(Pool& pool, const Gather& g) {
    for_each_row(pool, g.rows, g.columns, [&](int64_t i) {
        const float* in = g.x + index_at(g.row_indices, i) * g.row_stride;
        float* out = g.out + i * g.out_stride;
        if (g.column_indices) for (int64_t j = 0; j < g.columns; j++) out[j] = in[g.column_indices[j] * g.column_stride];
        else if (g.column_stride == 1) __builtin_memcpy(out, in, 4 * g.columns);
        else for (int64_t j = 0; j < g.columns; j++) out[j] = in[j * g.column_stride];
    });
}

// For a source whose columns are contiguous. A task copies a tile of them side by side, and transposes that copy.
void gather_by_columns(Pool& pool, const Gather& g) {
    constexpr int64_t TILE_ROWS = 512;
    constexpr int64_t TILE_COLUMNS = 128;
    constexpr int64_t STRIDE = TILE_ROWS + 16;  // a power of two would put a square in one set of the cache
    const int64_t down = cdiv(g.rows, TILE_ROWS);
    parallel(pool, down * cdiv(g.columns, TILE_COLUMNS), [&](int64_t task) {
        const int64_t top = task % down * TILE_ROWS;
        const int64_t left = task / down * TILE_COLUMNS;
        const int64_t rows = least(TILE_ROWS, g.rows - top);
        const int64_t columns = least(TILE_COLUMNS, g.columns - left);
        float* tile = (float*)scratch(Scratch::task, 4 * TILE_COLUMNS * STRIDE);
        for (int64_t j = 0; j < columns; j++) {
            const float* in = g.x + index_at(g.column_indices, left + j) * g.column_stride;
            if (g.row_indices) for (int64_t i = 0; i < rows; i++) tile[j * STRIDE + i] = in[g.row_indices[top + i]];
            else __builtin_memcpy(tile + j * STRIDE, in + top, 4 * rows);
        }
        for (int64_t i = 0; i < rows; i += LANES)
            copy_matrix(tile + i, 1, STRIDE, least(LANES, rows - i), columns, g.out + (top + i) * g.out_stride + left, g.out_stride);
    });
}

void gather(Pool& pool, const Gather& g) { (g.row_stride == 1 && g.column_stride != 1 ? gather_by_columns : gather_by_rows)(pool, g); }

void add(Pool& pool, const Sum& s) {
    for_each_row(pool, s.rows, s.columns, [&](int64_t row) {
        const float* x = s.x + row * s.x_stride;
        const float* y = s.y + row * s.y_stride;
        float* out = s.out + row * s.out_stride;
        const vf factor = splat(s.factor);
        for (int64_t i = 0, end = s.columns; i < end; i += LANES) store(out + i, load(x + i, end - i) + factor * load(y + i, end - i), end - i);
    });
}
