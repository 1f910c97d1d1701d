// Runs an encoder with error feedback over a span of columns, LANES rows at a time.

// Rounds the block whose positions start at `first`. Its targets in `t` become its rounded values.
// Each scale is fitted to the targets as they stand when it is first needed.
template <class F>
GS_FN void encode_with_feedback(const EncoderOf<F>& encoder, const Feedback& f, int first, vf* t, vi* bytes) {
    typedef typename EncoderOf<F>::State State;
    constexpr int group = EncoderOf<F>::group;
    State b;
    vf x[F::size], w[F::size], rounded[group];
    float importance[F::size], relative[F::size];
    int position_of[F::size];
    bool fitted[State::subs] = {};
    for (int position = first; position < first + F::size; position++) {
        const int column = f.column[position];
        x[column] = stretched_target<F>(t[position]);
        importance[column] = f.importance[position], position_of[column] = position;
    }
    scale_importance(importance, F::size, relative);
    weigh_for<F>(x, relative, w);
    fit_block(encoder, x, w, b);

    for (int position = first + F::size - group; position >= first; position -= group) {
        const int column = f.column[position], s = column / State::sub, start = s * State::sub;
        if (!fitted[s]) {
            for (int i = start; i < start + State::sub; i++) x[i] = stretched_target<F>(t[position_of[i]]);
            if constexpr (group > 1) encoder.fit_sub(x + start, w + start, s, b, EncoderOf<F>::thorough_trials);
            else encoder.fit_sub(x + start, w + start, s, b);
            fitted[s] = true;
        }
        for (int i = 0; i < group; i++) x[column + i] = stretched_target<F>(t[position + i]);
        encoder.assign(x + column, w + column, column, b, rounded);
        for (int at = position + group - 1; at >= position; at--) {
            const vf error = t[at] - rounded[at - position];
            t[at] = rounded[at - position];
            for (int k = 0; k < at; k++) t[k] = fma(error, splat(-f.coefficients[at * f.positions + k]), t[k]);
        }
    }
    pack(F(), b, bytes);
}

template <class F>
void round_blocks(Pool& pool, const Rounding& job) {
    const EncoderOf<F> encoder(job.tables);
    const Feedback feedback{job.column, job.importance, job.coefficients, int(job.positions)};
    parallel(pool, cdiv(job.rows, LANES), [&](int64_t task) {
        const int64_t row = task * LANES, rows = least(LANES, job.rows - row);
        vf t[SPAN];
        for (int position = 0; position < job.positions; position++) t[position] = load(job.values + position * job.rows + row, rows);
        for (int block = job.positions / F::size - 1; block >= 0; block--) {
            vi bytes[F::bytes];
            encode_with_feedback<F>(encoder, feedback, block * F::size, t, bytes);
            for (int lane = 0; lane < rows; lane++) {
                unsigned char* out = job.out + ((row + lane) * (job.positions / F::size) + block) * F::bytes;
                for (int k = 0; k < F::bytes; k++) out[k] = bytes[k][lane];
            }
        }
        for (int position = 0; position < job.positions; position++) store(job.values + position * job.rows + row, t[position], rows);
    });
}

void round_span(Pool& pool, const Rounding& job) {
    switch (job.type) {
#define X(F, id) case id: return round_blocks<F>(pool, job);
        GS_FORMATS(X)
#undef X
    }
}
