// Stored rows as floats: in order, or transposed so that each lane holds one row.

int64_t row_bytes(int type, int64_t columns) {
    switch (type) {
        case F32: return 4 * columns;
        case F16: case BF16: return 2 * columns;
        case COARSE: return columns % CoarseBlock::size ? 0 : columns / CoarseBlock::size * sizeof(CoarseBlock);
#define X(F, id) case id: return columns % F::size ? 0 : columns / F::size * F::bytes;
        GS_FORMATS(X)
#undef X
    }
    return 0;
}

template <class F>
void decode_blocks(Bytes row, int64_t first, int64_t count, Codebook codebook, float* out) {
    constexpr int groups = F::size / 32;
    for (int64_t g = first / 32; g < (first + count) / 32; g++, out += 32) {
        Group group;
        F::unpack(row + g / groups * F::bytes, g % groups, codebook, group);
        for (int half = 0; half < 32; half += 16)
            for (int i = half; i < half + 16; i++) out[i] = weight_of<F>(group, i);
    }
}

template <int Type>
void widen(Bytes data, int64_t count, float* out) {
    auto step = [&](int64_t i, int64_t n) {
        vh bits = {};
        __builtin_memcpy(&bits, data + 2 * i, 2 * n);
        store(out + i, Type == F16 ? halves_to_floats(bits) : bfloats_to_floats(bits), n);
    };
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) step(i, LANES);
    if (i < count) step(i, count - i);
}

// Columns first .. first + count of a row. For a block type both are multiples of 32, and for COARSE of 256.
void decode_span(int type, Bytes row, int64_t first, int64_t count, Codebook codebook, float* out) {
    switch (type) {
        case F32: __builtin_memcpy(out, row + 4 * first, 4 * count); return;
        case F16: return widen<F16>(row + 2 * first, count, out);
        case BF16: return widen<BF16>(row + 2 * first, count, out);
        case COARSE:
            for (int64_t i = 0; i < count; i += CoarseBlock::size) decode_coarse(row + row_bytes(COARSE, first + i), out + i);
            return;
#define X(F, id) case id: return decode_blocks<F>(row, first, count, codebook, out);
        GS_FORMATS(X)
#undef X
    }
}

void decode(const Matrix& m, float* out) {
    for (int64_t row = 0; row < m.rows; row++)
        decode_span(m.type, m.data + row * m.row_bytes, 0, m.columns, m.tables.codebook, out + row * m.columns);
}

// Lanes past the last row repeat it.
GS_FN Bytes row_at(const Matrix& m, int64_t row) { return m.data + least(row, m.rows - 1) * m.row_bytes; }

constexpr int SPAN = 256;

// Up to SPAN columns of LANES rows. Column `first + i` goes to out[i * stride], and the count is
// rounded up to whole vectors.
void decode_lanes(const Matrix& m, int64_t row, int64_t first, int64_t count, vf* out, int stride) {
    vf rows[LANES][SPAN / LANES];
    const int64_t vectors = cdiv(count, LANES);
    for (int lane = 0; lane < LANES; lane++) {
        rows[lane][vectors - 1] = vf{};
        decode_span(m.type, row_at(m, row + lane), first, count, m.tables.codebook, (float*)rows[lane]);
    }
    for (int64_t v = 0; v < vectors; v++) {
        vf square[LANES];
        GS_UNROLL(16)
        for (int lane = 0; lane < LANES; lane++) square[lane] = rows[lane][v];
        transpose(square);
        GS_UNROLL(16)
        for (int i = 0; i < LANES; i++) out[(v * LANES + i) * stride] = square[i];
    }
}
