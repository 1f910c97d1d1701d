// Encoders for formats without a minimum: a weight is a scale times a level.

// Trial levels for a sub-block's extreme value: `count` of them, evenly spaced from `first` to `last`.
struct Trials {
    float first, last;
    int count;
    GS_FN float operator[](int i) const { return count > 1 ? first + (last - first) * i / (count - 1) : first; }
};

// The best scale so far. `gain` is the squared error that it removes, and `curvature` how fast the
// error grows as the scale moves off.
struct ScaleFit {
    vf scale = splat(0), curvature = splat(0), gain = splat(-1);

    // Takes the least-squares scale of one choice of levels, from its sums of w x l and w l l.
    GS_FN void offer(vf xl, vf ll) {
        vf fitted = ratio(xl, ll);
        auto better = fitted * xl > gain;
        gain = better ? fitted * xl : gain;
        scale = better ? fitted : scale;
        curvature = better ? ll : curvature;
    }
};

// Rounds N values at each trial, three at a time so that their sums overlap in the pipeline.
template <int N, class Levels>
GS_FN void search_scale(const vf* x, const vf* w, const Levels& levels, vf signed_max, Trials trials, ScaleFit& fit) {
    constexpr int T = 3;
    vf unit = ratio(splat(1), signed_max);
    for (int first = 0; first < trials.count; first += T) {
        vf inverse[T], xl[T] = {}, ll[T] = {};
        for (int t = 0; t < T; t++) inverse[t] = unit * trials[first + t < trials.count ? first + t : first];
        for (int i = 0; i < N; i++)
            for (int t = 0; t < T; t++) {
                vf level = levels.near(x[i], inverse[t]), weighted = w[i] * level;
                xl[t] = fma(weighted, x[i], xl[t]);
                ll[t] = fma(weighted, level, ll[t]);
            }
        for (int t = 0; t < T; t++) fit.offer(xl[t], ll[t]);
    }
}

// A block's scale is the same problem one level up: its values are the sub-blocks' ideal scales.
template <int Subs, class Levels>
GS_FN vf fit_block_scale(const vf* ideal, const vf* curvature, const Levels& levels, float top) {
    ScaleFit fit;
    search_scale<Subs>(ideal, curvature, levels, extreme<Subs>(ideal), {top * 1.04f, top * 0.82f, 18}, fit);
    return fit.scale;
}

template <int N, class Levels>
GS_FN vf error_at(const vf* x, const vf* w, const Levels& levels, vf scale) {
    vf inverse = ratio(splat(1), scale), error[2] = {};
    for (int i = 0; i < N; i += 2)
        for (int k = 0; k < 2; k++) {
            vf miss = fma(levels.near(x[i + k], inverse), -scale, x[i + k]);
            error[k] = fma(w[i + k] * miss, miss, error[k]);
        }
    return error[0] + error[1];
}

// `Spec` gives the levels and the search. Sub-scales lie in -Spec::top..Spec::top - 1.
template <class F, int Sub, class Spec>
struct SymmetricEncoder {
    typedef Block<F::size, Sub> State;
    enum : int { group = 1 };
    typename Spec::Levels levels;

    GS_FN explicit SymmetricEncoder(const Tables& tables) : levels(tables.codebook) {}

    // Levels reach further below zero than above, so the scale's sign is searched too.
    GS_FN void fit_ideal(const vf* x, const vf* w, int s, State& b) const {
        vf signed_max = extreme<Sub>(x);
        if (Spec::down().count == 0) signed_max = magnitude(signed_max);
        ScaleFit fit;
        search_scale<Sub>(x, w, levels, signed_max, Spec::down(), fit);
        search_scale<Sub>(x, w, levels, signed_max, Spec::up(), fit);
        b.ideal[s] = fit.scale, b.curvature[s] = fit.curvature;
    }

    GS_FN void fit_scale(State& b) const {
        if constexpr (State::subs == 1) b.d = storable(b.ideal[0]);
        else b.d = storable(fit_block_scale<State::subs>(b.ideal, b.curvature, Integers<-Spec::top, Spec::top - 1>(), -Spec::top));
    }

    GS_FN void fit_sub(const vf* x, const vf* w, int s, State& b) const {
        b.scale[s] = splat(1);
        if constexpr (State::subs > 1) {
            vf first = ratio(b.ideal[s], b.d) - 0.5f * (Spec::sub_trials - 1), least = splat(INFINITE);
            for (int t = 0; t < Spec::sub_trials; t++) {
                vf scale = round_within(first + float(t), -Spec::top, Spec::top - 1);
                vf error = error_at<Sub>(x, w, levels, b.d * scale);
                b.scale[s] = error < least ? scale : b.scale[s];
                least = vmin(error, least);
            }
        }
    }

    GS_FN void assign(const vf* x, const vf*, int column, State& b, vf* rounded) const {
        vf scale = b.d * b.scale[column / Sub];
        *rounded = scale * levels.choose(*x, ratio(splat(1), scale), b.code[column]);
    }
};

// MXFP4's scale is a power of two, so the three around the block's amax are all that can win.
struct Mxfp4Encoder {
    typedef Block<32, 32> State;
    enum : int { group = 1 };

    GS_FN explicit Mxfp4Encoder(const Tables&) {}

    GS_FN void fit_ideal(const vf* x, const vf* w, int, State& b) const {
        vf power = vmax(as_float(as_int(extreme<32>(x)) & 0x7f800000), splat(0x1p-78f));
        vf least = splat(INFINITE);
        b.ideal[0] = power;
        for (float share = 0.25f; share > 0.05f; share *= 0.5f) {
            vf error = error_at<32>(x, w, Fp4Levels(), power * share);
            b.ideal[0] = error < least ? power * share : b.ideal[0];
            least = vmin(error, least);
        }
    }

    GS_FN void fit_scale(State& b) const { b.d = b.ideal[0]; }

    GS_FN void fit_sub(const vf*, const vf*, int, State& b) const { b.scale[0] = splat(1); }

    GS_FN void assign(const vf* x, const vf*, int column, State& b, vf* rounded) const {
        *rounded = b.d * Fp4Levels().choose(*x, 1.0f / b.d, b.code[column]);
    }
};

// NVFP4 has no scale for the block, and an E4M3 scale for each sub-block. Those are counted in steps, as NVFP4::steps does.
// The levels are far apart at the top, so the best scale may put the amax at 4 and not at 6, or clip it.
struct Nvfp4Encoder {
    typedef Block<64, 16> State;
    enum : int { group = 1, first_trial = -2, last_trial = 7, largest_e4m3 = 126 };
    enum : int { rebias = 129 << 3 };  // from a float's exponent and three mantissa bits to E4M3's

    GS_FN explicit Nvfp4Encoder(const Tables&) {}

    // The largest E4M3 scale of at most that many steps, as if its exponent had no limit.
    static GS_FN vi e4m3_of(vf steps) { return steps < 8.0f ? to_int(vmin(steps, splat(8))) : (as_int(steps) >> 20) - int(rebias); }
    static GS_FN vf steps_of(vi e4m3) { return e4m3 < 8 ? to_float(e4m3) : as_float((e4m3 + int(rebias)) << 20); }

    GS_FN void fit_ideal(const vf*, const vf*, int, State&) const {}

    GS_FN void fit_scale(State& b) const { b.d = splat(1.0f / 1024); }

    // The trials are the neighbours of the scale that puts the amax at the top level.
    GS_FN void fit_sub(const vf* x, const vf* w, int s, State& b) const {
        const vi fitting = e4m3_of(magnitude(extreme<16>(x)) * (1024.0f / 12));
        vf least = splat(INFINITE), best = splat(1);
        for (int trial = first_trial; trial <= last_trial; trial++) {
            const vf steps = steps_of(vmin(vmax(fitting + trial, splat_int(1)), splat_int(largest_e4m3)));
            const vf error = error_at<16>(x, w, Fp4Levels(), b.d * steps);
            best = error < least ? steps : best;
            least = vmin(error, least);
        }
        b.scale[s] = best;
    }

    GS_FN void assign(const vf* x, const vf*, int column, State& b, vf* rounded) const {
        const vf scale = b.d * b.scale[column / 16];
        *rounded = scale * Fp4Levels().choose(*x, ratio(splat(1), scale), b.code[column]);
    }
};
