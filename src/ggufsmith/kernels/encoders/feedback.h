// Rounding with error feedback. The columns of a span are rounded from the last place to the first.
// Each one's error moves the targets of those still to come, by as much as they can make up for it.
// quant/feedback.py chooses the order and derives those amounts from the Hessian.

// What all rows share. Each block takes F::size places in a row.
struct Feedback {
    const int* column;        // of each place, within its block. A group's columns stay side by side.
    const float* importance;  // of each place's error
    const float* push;        // [place][earlier place]: how far that target falls for a unit of error
    int places;
};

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
        x[column] = clamp(t[place], -1e12f, 1e12f);
        importance[column] = f.importance[place], place_of[column] = place;
    }
    scale_importance(importance, F::size, relative);
    weigh_for<F>(x, relative, w);
    encoder.fit_scale(x, w, b);

    for (int place = first + F::size - group; place >= first; place -= group) {
        const int column = f.column[place], s = column / State::sub, start = s * State::sub;
        if (!fitted[s]) {
            for (int i = start; i < start + State::sub; i++) x[i] = clamp(t[place_of[i]], -1e12f, 1e12f);
            encoder.fit_sub(x + start, w + start, s, b);
            fitted[s] = true;
        }
        for (int i = 0; i < group; i++) x[column + i] = clamp(t[place + i], -1e12f, 1e12f);
        encoder.assign(x + column, w + column, column, b, rounded);
        for (int at = place + group - 1; at >= place; at--) {
            const vf error = t[at] - rounded[at - place];
            t[at] = rounded[at - place];
            for (int k = 0; k < at; k++) t[k] = fma(error, splat(-f.push[at * f.places + k]), t[k]);
        }
    }
    pack(F(), b, bytes);
}
