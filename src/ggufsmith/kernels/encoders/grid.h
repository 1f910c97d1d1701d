// Encoders for the IQ1, IQ2 and IQ3 formats, which round four or eight weights at once.
//
// A rounder's `round` returns a group's least error at a scale. With Locate it also gives the
// codes, signs and levels. `shift` is a choice that a whole sub-block shares; only IQ1_S has one.

// Grid entries are magnitudes, and signs are stored apart. With Parity, eight weights must have an
// even number of negatives.
template <int Dims, int Count, bool Parity>
struct SignedRounder {
    enum : int { group = Parity ? 8 : Dims, shifts = 1 };
    GridSearch<Dims, Count> search;

    template <bool Locate>
    GS_FN vf round(const vf* x, const vf* w, vf scale, vf, vi* code, vi* negative, vf* level) const {
        vf target[group], error = {};
        for (int i = 0; i < group; i++) target[i] = magnitude(x[i]);
        if constexpr (Parity) {
            // A wrong sign adds an error in proportion to w * |x|: the least of those takes it.
            vi odd = {}, cheapest = splat_int(0x7fffffff);
            for (int i = 0; i < 8; i++) {
                odd ^= as_int(x[i]);
                cheapest = vmin(cheapest, (as_int(w[i] * target[i]) & ~7) | i);
            }
            vi flipped = odd < 0 ? cheapest & 7 : splat_int(8);
            for (int i = 0; i < 8; i++) target[i] = flipped == i ? -target[i] : target[i];
        }
        for (int i = 0; i < group; i += Dims) {
            error += search.template nearest<Locate>(target + i, w + i, scale, Locate ? code + i : code);
            if constexpr (Locate) search.levels_of(code[i], level + i);
        }
        if constexpr (Locate)
            for (int i = 0; i < group; i++) {
                negative[i] = (as_int(x[i]) ^ as_int(target[i])) >> 31 & 1;
                level[i] = negative[i] != 0 ? -level[i] : level[i];
            }
        return error;
    }
};

// IQ1: entries of -1, 0 and 1, shifted an eighth up or down, by sub-block or by group.
template <bool ShiftByGroup>
struct ShiftedRounder {
    enum : int { group = 8, shifts = ShiftByGroup ? 1 : 2 };
    GridSearch<8, 3> search;

    template <bool Locate>
    GS_FN vf shifted(const vf* x, const vf* w, vf scale, vf shift, vi* code) const {
        vf target[8];
        for (int i = 0; i < 8; i++) target[i] = x[i] - scale * shift;
        return search.template nearest<Locate>(target, w, scale, code);
    }

    template <bool Locate>
    GS_FN vf round(const vf* x, const vf* w, vf scale, vf shift, vi* code, vi* negative, vf* level) const {
        vf error = shifted<Locate>(x, w, scale, ShiftByGroup ? splat(0.125f) : shift, code);
        if constexpr (ShiftByGroup) {
            vi other = {};
            vf down = shifted<Locate>(x, w, scale, splat(-0.125f), &other);
            shift = down < error ? splat(-0.125f) : splat(0.125f);
            if constexpr (Locate) *code = down < error ? other : *code;
            error = vmin(down, error);
        }
        if constexpr (Locate) {
            *negative = as_int(shift) >> 31 & 1;
            search.levels_of(*code, level);
            for (int i = 0; i < 8; i++) level[i] += shift;
        }
        return error;
    }
};

// Sub-scales are the odd numbers up to 2 * Spec::top + 1, and count in units of d / Spec::divisor.
// The sub-block's shift is kept in State::min.
template <class F, class Spec>
struct GridEncoder {
    typedef Block<F::size, F::sub> State;
    typedef typename Spec::Rounder Rounder;
    enum : int { group = Rounder::group, N = F::sub, thorough_trials = Spec::sub_trials + 4 };
    Rounder rounder;

    GS_FN explicit GridEncoder(const Tables& tables) : rounder{decltype(rounder.search)(tables)} {}

    // The least-squares scale of the entries that are nearest at this one.
    GS_FN ScaleFit refit(const vf* x, const vf* w, vf scale) const {
        vf xl = {}, ll = {};
        for (int first = 0; first < N; first += group) {
            vi code[group], negative[group];
            vf level[group];
            rounder.template round<true>(x + first, w + first, scale, splat(0.125f), code, negative, level);
            for (int i = 0; i < group; i++) {
                vf weighted = w[first + i] * level[i];
                xl = fma(weighted, x[first + i], xl);
                ll = fma(weighted, level[i], ll);
            }
        }
        ScaleFit fit;
        fit.offer(vmax(xl, splat(0)), ll);
        return fit;
    }

    // A grid's entries are of much the same length, so the search starts from the values' size.
    template <class B>
    GS_FN void fit_ideal(const vf* x, const vf* w, int s, B& b) const {
        vf power = {}, weight = {};
        for (int i = 0; i < N; i++) power = fma(w[i] * x[i], x[i], power), weight += w[i];
        vf size = vsqrt(ratio(power, weight));
        size += (magnitude(extreme<N>(x)) * 0.45f - size) * Spec::amax_fraction;
        const ScaleFit fit = refit(x, w, size * (1 / Spec::typical_level));
        b.ideal[s] = fit.scale, b.curvature[s] = fit.curvature;
    }

    GS_FN void fit_scale(State& b) const {
        vf unit = fit_block_scale<State::subs>(b.ideal, b.curvature, OddIntegers<Spec::top>(), 2 * Spec::top + 1);
        b.d = storable(unit * float(Spec::divisor));
    }

    template <class B>
    GS_FN void fit_sub(const vf* x, const vf* w, int s, B& b, int trials = Spec::sub_trials) const {
        vf unit = b.d * (1.0f / Spec::divisor), least = splat(INFINITE);
        vf first = round_within((ratio(b.ideal[s], unit) - float(trials)) * 0.5f, 0, Spec::top + 1 - trials);
        b.scale[s] = splat(1), b.min[s] = splat(0.125f);
        for (int t = 0; t < trials * Rounder::shifts; t++) {
            vf scale = (first + float(t / Rounder::shifts)) * 2.0f + 1.0f, error = {};
            vf shift = splat(t % Rounder::shifts ? -0.125f : 0.125f);
            for (int i = 0; i < N; i += group)
                error += rounder.template round<false>(x + i, w + i, unit * scale, shift, nullptr, nullptr, nullptr);
            b.scale[s] = error < least ? scale : b.scale[s];
            b.min[s] = error < least ? shift : b.min[s];
            least = vmin(error, least);
        }
    }

    template <class B>
    GS_FN void assign(const vf* x, const vf* w, int column, B& b, vf* rounded) const {
        vf scale = b.d * (1.0f / Spec::divisor) * b.scale[column / N];
        rounder.template round<true>(x, w, scale, b.min[column / N], b.code + column, b.negative + column, rounded);
        for (int i = 0; i < group; i++) rounded[i] *= scale;
    }
};
