// Runs an encoder with error feedback over a span of columns, LANES rows at a time.

template <class F>
void round_blocks(Pool& pool, const Rounding& job) {
    const EncoderOf<F> encoder(job.tables);
    const Feedback feedback{job.column, job.importance, job.push, int(job.places)};
    parallel(pool, pieces(job.rows, LANES), [&](int64_t task) {
        const int64_t row = task * LANES, rows = least(LANES, job.rows - row);
        vf t[SPAN];
        for (int place = 0; place < job.places; place++) t[place] = load(job.values + place * job.rows + row, rows);
        for (int block = job.places / F::size - 1; block >= 0; block--) {
            vi bytes[F::bytes];
            encode_with_feedback<F>(encoder, feedback, block * F::size, t, bytes);
            for (int lane = 0; lane < rows; lane++) {
                unsigned char* out = job.out + ((row + lane) * (job.places / F::size) + block) * F::bytes;
                for (int k = 0; k < F::bytes; k++) out[k] = bytes[k][lane];
            }
        }
        for (int place = 0; place < job.places; place++) store(job.values + place * job.rows + row, t[place], rows);
    });
}

void round_span(Pool& pool, const Rounding& job) {
    switch (job.type) {
#define X(F, id) case id: return round_blocks<F>(pool, job);
        GS_FORMATS(X)
#undef X
    }
}
