// Encoders for formats with a minimum: a weight is a scale times a level in 0..F::highest, less
// the minimum. `Spec` gives the search. Sub-scales and sub-minimums lie in 0..Spec::top.

template <class F, class Spec>
struct AffineEncoder {
    typedef Block<F::size, F::sub> State;
    enum : int { group = 1, N = F::sub, T = 3 };

    // The sums that least squares needs of a sub-block, and the best line through it so far.
    struct Line {
        vf weight, mean;
        vf scale = splat(0), mean_level = splat(0), min = splat(0), curvature = splat(0), gain = splat(-INFINITE);

        // Takes the line through one choice of levels, from its sums of w l, w l l and w l (x - mean).
        GS_FN void offer(vf l, vf ll, vf xl) {
            vf centre = ratio(l, weight), spread = ll - centre * l;
            vf slope = spread > ll * 1e-5f ? ratio(xl, spread) : splat(0), offset = slope * centre - mean;
            vf won = slope * xl;
            if constexpr (State::subs > 1) {  // a stored minimum is never above zero
                vf through_zero = xl + mean * l;
                auto bound = offset < 0.0f;
                slope = bound ? ratio(through_zero, ll) : slope;
                won = bound ? slope * through_zero - mean * mean * weight : won;
                offset = bound ? splat(0) : offset;
            }
            auto better = won > gain;
            gain = better ? won : gain;
            scale = better ? slope : scale;
            min = better ? offset : min;
            mean_level = better ? centre : mean_level;
            curvature = better ? ll : curvature;
        }
    };

    GS_FN explicit AffineEncoder(const Tables&) {}

    static GS_FN vf near(vf x, vf inverse, vf offset) { return round_within(fma(x, inverse, offset), 0, F::highest); }

    static GS_APART void try_lines(const vf* centred, const vf* w, const vf* inverse, const vf* offset, Line& line) {
        vf l[T] = {}, ll[T] = {}, xl[T] = {};
        for (int i = 0; i < N; i++)
            for (int t = 0; t < T; t++) {
                vf level = near(centred[i], inverse[t], offset[t]), weighted = w[i] * level;
                l[t] += weighted;
                ll[t] = fma(weighted, level, ll[t]);
                xl[t] = fma(weighted, centred[i], xl[t]);
            }
        for (int t = 0; t < T; t++) line.offer(l[t], ll[t], xl[t]);
    }

    // Each end of the range is tried a little inside and outside the levels, in every pairing.
    static GS_FN Line fit_line(const vf* x, const vf* w) {
        vf low = State::subs > 1 ? splat(0) : x[0], high = x[0], weight = {}, total = {}, centred[N];
        for (int i = 0; i < N; i++) {
            low = vmin(low, x[i]), high = vmax(high, x[i]);
            weight += w[i];
            total = fma(w[i], x[i], total);
        }
        Line line{weight, ratio(total, weight)};
        for (int i = 0; i < N; i++) centred[i] = x[i] - line.mean;

        const Trials overhang = Spec::overhang();
        vf unit = ratio(splat(1), high - low), inverse[T], offset[T];
        for (int first = 0; first < overhang.count * overhang.count; first += T) {
            for (int t = 0; t < T; t++) {
                int trial = (first + t) % (overhang.count * overhang.count);
                float below = overhang[trial / overhang.count], above = overhang[trial % overhang.count];
                inverse[t] = unit * (F::highest + below + above);
                offset[t] = (line.mean - low) * inverse[t] - below;
            }
            try_lines(centred, w, inverse, offset, line);
        }
        for (int t = 0; t < T; t++) {  // then the best line again, and just beside it
            inverse[t] = ratio(splat(1), line.scale);
            offset[t] = (line.mean + line.min) * inverse[t] + 0.11f * (t - 1);
        }
        try_lines(centred, w, inverse, offset, line);
        return line;
    }

    GS_FN void fit_ideal(const vf* x, const vf* w, int s, State& b) const {
        const Line line = fit_line(x, w);
        b.ideal[s] = line.scale, b.ideal_min[s] = line.min, b.mean_level[s] = line.mean_level;
        b.curvature[s] = line.curvature, b.weight[s] = line.weight;
    }

    GS_FN void fit_scale(State& b) const {
        if constexpr (State::subs == 1) {
            b.d = storable(b.ideal[0]);
            b.dmin = half_value(half_bits(b.ideal_min[0] + (b.d - b.ideal[0]) * b.mean_level[0]));
        } else {
            b.d = storable(fit_block_scale<State::subs>(b.ideal, b.curvature, Integers<0, Spec::top>(), Spec::top));
            b.dmin = storable(fit_block_scale<State::subs>(b.ideal_min, b.weight, Integers<0, Spec::top>(), Spec::top));
        }
    }

    // Tries the stored scales around the ideal one, each with the two minimums that keep the
    // sub-block's centre where it was.
    GS_FN void fit_sub(const vf* x, const vf* w, int s, State& b) const {
        b.scale[s] = b.min[s] = splat(1);
        if constexpr (State::subs > 1) {
            vf first = ratio(b.ideal[s], b.d) - 0.5f * (Spec::sub_trials - 1), least = splat(INFINITE);
            for (int t = 0; t < Spec::sub_trials; t++) {
                vf scale = round_within(first + float(t), 0, Spec::top), step = b.d * scale;
                vf wanted = ratio(b.ideal_min[s] + (step - b.ideal[s]) * b.mean_level[s], b.dmin);
                vf inverse = ratio(splat(1), step), min[2], shift[2], error[2] = {};
                for (int k = 0; k < 2; k++) {
                    min[k] = round_within(wanted + (k - 0.5f), 0, Spec::top);
                    shift[k] = b.dmin * min[k];
                }
                for (int i = 0; i < N; i++)
                    for (int k = 0; k < 2; k++) {
                        vf value = x[i] + shift[k];
                        vf miss = fma(Integers<0, F::highest>().near(value, inverse), -step, value);
                        error[k] = fma(w[i] * miss, miss, error[k]);
                    }
                for (int k = 0; k < 2; k++) {
                    auto better = error[k] < least;
                    b.scale[s] = better ? scale : b.scale[s];
                    b.min[s] = better ? min[k] : b.min[s];
                    least = vmin(error[k], least);
                }
            }
        }
    }

    GS_FN void assign(const vf* x, const vf*, int column, State& b, vf* rounded) const {
        vf step = b.d * b.scale[column / N], shift = b.dmin * b.min[column / N];
        *rounded = step * Integers<0, F::highest>().choose(*x + shift, ratio(splat(1), step), b.code[column]) - shift;
    }
};
