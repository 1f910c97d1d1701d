// Runs an encoder with error feedback over a span of columns, LANES rows at a time.

// Rounds the block whose places start at `first`. Its targets in `t` become its rounded values.
// Each scale is fitted to the targets as they stand when it is first needed.
template <class F>
GS_FN void encode_with_feedback(const EncoderOf<F>& encoder, const Feedback& f, int first, vf* t, vi* bytes) {
    typedef typename EncoderOf<F>::State State;
    constexpr int group = EncoderOf<F>::group;
    State b;
    vf x[F::size], w[F::size], rounded[group];
    float importance[F::size], relative[F::size];
    int place_of[F::size];
    bool fitted[State::subs] = {};
    for (int place = first; place < first + F::size; place++) {
        const int column = f.column[place];
        x[column] = aimed<F>(t[place]);
        importance[column] = f.importance[place], place_of[column] = place;
    }
    scale_importance(importance, F::size, relative);
    weigh_for<F>(x, relative, w);
    fit_block(encoder, x, w, b);

    for (int place = first + F::size - group; place >= first; place -= group) {
        const int column = f.column[place], s = column / State::sub, start = s * State::sub;
        if (!fitted[s]) {
            for (int i = start; i < start + State::sub; i++) x[i] = aimed<F>(t[place_of[i]]);
            if constexpr (group > 1) encoder.fit_sub(x + start, w + start, s, b, EncoderOf<F>::thorough_trials);
            else encoder.fit_sub(x + start, w + start, s, b);
            fitted[s] = true;
        }
        for (int i = 0; i < group; i++) x[column + i] = aimed<F>(t[place + i]);
        encoder.assign(x + column, w + column, column, b, rounded);
        for (int at = place + group - 1; at >= place; at--) {
            const vf error = t[at] - rounded[at - place];
            t[at] = rounded[at - place];
            for (int k = 0; k < at; k++) t[k] = fma(error, splat(-f.push[at * f.places + k]), t[k]);
        }
    }
    pack(F(), b, bytes);
}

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
