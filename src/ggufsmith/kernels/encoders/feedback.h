// Rounding with error feedback. The columns of a span are rounded from the last place to the first.
// Each one's error moves the targets of those still to come, by as much as they can make up for it.
// quant/cholesky.py chooses the order and derives those amounts from the Hessian.

// What all rows share. Each block takes F::size places in a row.
struct Feedback {
    const int* column;        // of each place, within its block. A group's columns stay side by side.
    const float* importance;  // of each place's error
    const float* push;        // [place][earlier place]: how far that target falls for a unit of error
    int places;
};

// The nearest entries of a grid come out shorter than their values, by about 1.7 / 4^bits, and that adds up through a
// model. Values are lengthened by half of it before they are rounded. All of it would add more noise than it removes.
template <int Bytes> struct Stretch { static constexpr float value = Stretch<Bytes - 1>::value * 0.9576033f; };  // 4^(-8 / 256)
template <> struct Stretch<0> { static constexpr float value = 0.85f; };

template <class F>
GS_FN vf aimed(vf target) {
    if constexpr (EncoderOf<F>::group > 1) target *= 1 + Stretch<F::bytes>::value;
    return clamp(target, -1e12f, 1e12f);
}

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
    encoder.fit_scale(x, w, b);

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
