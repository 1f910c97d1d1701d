// Runs an encoder over a matrix, LANES rows at a time.

const float* relative_importance(const float* importance, int64_t columns, int size) {
    float* out = (float*)scratch(Scratch::call, 4 * columns);
    for (int64_t first = 0; first < columns; first += size) scale_importance(importance ? importance + first : nullptr, size, out + first);
    return out;
}

template <class F>
float encode_blocks(const Matrix& source, Tables tables, const float* importance, unsigned char* out) {
    const EncoderOf<F> encoder(tables);
    const int64_t out_row = source.columns / F::size * F::bytes;
    importance = relative_importance(importance, source.columns, F::size);
    vi amax = {};
    for (int64_t row = 0; row < source.rows; row += LANES)
        for (int64_t first = 0; first < source.columns; first += SPAN) {
            const int64_t count = least(SPAN, source.columns - first);
            vf x[SPAN];
            decode_lanes(source, row, first, count, x, 1);
            raise_amax(amax, x, count);
            for (int64_t i = 0; i < count; i += F::size) {
                vi bytes[F::bytes];
                encode_block<F>(encoder, x + i, importance + first + i, bytes);
                for (int lane = 0; lane < least(LANES, source.rows - row); lane++) {
                    unsigned char* block = out + (row + lane) * out_row + (first + i) / F::size * F::bytes;
                    for (int k = 0; k < F::bytes; k++) block[k] = bytes[k][lane];
                }
            }
        }
    return amax_value(amax);
}

GS_FN vi bfloat_bits(vf x) {
    vu bits = (vu)clamp(x, -0x1.fep127f, 0x1.fep127f);
    return (vi)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// For the types that are encoded along a row: floats and COARSE.
float encode_rows(const Matrix& source, int type, unsigned char* out) {
    static_assert(SPAN == CoarseBlock::size);
    vi amax = {};
    for (int64_t row = 0; row < source.rows; row++)
        for (int64_t first = 0; first < source.columns; first += SPAN) {
            const int64_t count = least(SPAN, source.columns - first), vectors = cdiv(count, LANES);
            vf x[SPAN / LANES];
            vh narrow[SPAN / LANES];
            x[vectors - 1] = vf{};
            decode_span(source.type, row_at(source, row), first, count, source.tables.codebook, (float*)x);
            raise_amax(amax, x, vectors);
            if (type == COARSE) {
                encode_coarse((const float*)x, out);
            } else {
                for (int64_t v = 0; type != F32 && v < vectors; v++)
                    narrow[v] = __builtin_convertvector(type == F16 ? half_bits(x[v]) : bfloat_bits(x[v]), vh);
                __builtin_memcpy(out, type == F32 ? (void*)x : (void*)narrow, row_bytes(type, count));
            }
            out += row_bytes(type, count);
        }
    return amax_value(amax);
}

float encode(const Matrix& source, int type, Tables tables, const float* importance, unsigned char* out) {
    switch (type) {
#define X(F, id) case id: return encode_blocks<F>(source, tables, importance, out);
        GS_FORMATS(X)
#undef X
    }
    return encode_rows(source, type, out);
}
