// Packing and matmul for a type that is known at run time.

int64_t packed_bytes(int type, int64_t rows, int64_t columns) {
    switch (type) {
        case BF16: return cdiv(rows, HEIGHT) * bfloat_strip_bytes(columns);
        case COARSE: return cdiv(rows, HEIGHT) * (columns / NARROW_RUN) * sizeof(NarrowStrip);
#define X(F, id) case id: return cdiv(rows, HEIGHT) * (columns / PanelOf<F>::run) * sizeof(PackedOf<F>);
        GS_INT8_FORMATS(X)
#undef X
    }
    return cdiv(rows, HEIGHT) * float_strip_bytes(type, columns);
}

void pack(Pool& pool, const Matrix& first, int64_t matrices, unsigned char* out) {
    const int64_t strips = cdiv(first.rows, HEIGHT), bytes = packed_bytes(first.type, 1, first.columns);
    parallel(pool, matrices * strips, [&](int64_t task) {
        Matrix m = first;
        m.data += task / strips * m.rows * m.row_bytes;
        const int64_t row = task % strips * HEIGHT;
        void* to = out + task * bytes;
        switch (m.type) {
            case F32: return pack_floats(m, row, (vu*)to);
            case F16: return pack_floats(m, row, (vh*)to);
            case BF16: return pack_bfloats(m, row, (BfloatHead*)to);
            case COARSE: return pack_coarse(m, row, (NarrowStrip*)to);
#define X(F, id) case id: return pack_blocks<PanelOf<F>>(m, row, unpack_groups<F, PanelOf<F>::run / 32>, coding_of<F>(m.tables.codebook), (PackedOf<F>*)to);
            GS_INT8_FORMATS(X)
#undef X
        }
        decode_strip(m, row, (vf*)to);
    });
}

void matmul(Pool& pool, const Matmul& job) {
    if (job.weights.type == BF16) return matmul_bfloat(pool, job);
    switch (job.round_input || job.packed ? job.weights.type : F32) {
        case COARSE: return matmul_coarse(pool, job);
#define X(F, id) case id: return matmul_int8<PanelOf<F>, PackedOf<F>>(pool, job, unpack_groups<F, PanelOf<F>::run / 32>, coding_of<F>(job.weights.tables.codebook));
        GS_INT8_FORMATS(X)
#undef X
    }
    matmul_float(pool, job);
}
