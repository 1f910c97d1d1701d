// Matmul straight on quantized weights. Activations are rounded to int8 in the runs that llama.cpp
// uses on a CPU: 256 values for the 256-weight formats, 32 for the rest. A strip of rows is unpacked
// once, and one kernel serves every format. Sums within a run are exact integers.

template <int Run, int Sub>
struct RoundedRun {
    enum : int { subs = Run / Sub, pairs = (subs + 1) / 2 };
    int code[Run / 4];
    int sums[pairs];  // of each sub-block's codes, as int16
    float d;

    void round(const float* x) {
        vi top = {};
        for (int i = 0; i < Run; i += LANES) top = vmax(top, as_int(magnitude(load(x + i))));
        const float peak = peak_value(top), inverse = peak > 1e-30f ? 127 / peak : 0;
        d = Run == 32 ? half_value(half_bits(splat(peak / 127)))[0] : peak / 127;
        d += peak - peak;  // a value that is not finite must spoil the result, not vanish from it
        int whole[Run];
        signed char narrow[Run];
        short sum[2 * pairs] = {};
        for (int i = 0; i < Run; i += LANES) store((float*)whole + i, as_float(to_int(round_within(load(x + i) * inverse, -127, 127))));
        for (int i = 0; i < Run; i++) narrow[i] = whole[i];
        for (int s = 0; s < subs; s++) {
            int total = 0;
            for (int i = 0; i < Sub; i++) total += whole[s * Sub + i];
            sum[s] = total;
        }
        __builtin_memcpy(code, narrow, sizeof code);
        __builtin_memcpy(sums, sum, sizeof sums);
    }
};

template <int Run, int Sub, int Span, bool HasMin>
struct Panel {
    typedef RoundedRun<Run, Sub> Input;
    typedef Dot4<Span> Dot;
    enum : int { run = Run, subs = Input::subs, pairs = Input::pairs, depth = Dot::depth < Sub / 4 ? Dot::depth : Sub / 4 };
    enum : int { tile = LANES == 16 ? 6 : 4 };

    vi code[Run / 4][STRIP];
    vi scale[subs][STRIP];
    // What multiplies each sub-block's sum of activations, as int16: its minimum, or the bias that
    // made its codes unsigned.
    vi shift[pairs][STRIP];
    vf d[STRIP], dmin[STRIP];

    template <class F>
    static constexpr unsigned char bias = Dot::is_unsigned ? -F::lowest : 0;

    template <class F>
    GS_FN void add_bias() {
        for (int k = 0; bias<F> && k < Run / 4; k++)
            for (int r = 0; r < STRIP; r++) code[k][r] = (vi)((vb)code[k][r] + bias<F>);
    }

    template <class F>
    GS_FN void unpack(Bytes row, int64_t index, Codebook codebook, int r, int lane) {
        constexpr int groups = F::size / 32;
        short shifts[2 * pairs] = {};
        GS_UNROLL(8)
        for (int g = 0; g < Run / 32; g++) {
            Group group;
            if constexpr (Run == 256) F::unpack(row + index * F::bytes, g, codebook, group);
            else F::unpack(row + index / groups * F::bytes, index % groups, codebook, group);
            for (int k = 0; k < 8; k++) ((unsigned*)&code[8 * g + k][r])[lane] = group.word[k];
            for (int h = 0; h < 32 / Sub; h++) {
                const int s = g * (32 / Sub) + h;
                scale[s][r][lane] = Dot::multiplier(group.scale[h]);
                shifts[s] = HasMin ? group.min[h] : group.scale[h] * bias<F>;
            }
            d[r][lane] = group.d, dmin[r][lane] = -group.dmin;
        }
        for (int p = 0; p < pairs; p++) __builtin_memcpy((int*)&shift[p][r] + lane, shifts + 2 * p, 4);
    }

#define GS_EACH_SUM GS_UNROLL(6) for (int t = 0; t < T; t++) GS_UNROLL(2) for (int r = 0; r < STRIP; r++)

    template <int T>
    GS_FN void apply(const Input* const* input, int64_t index, vf (&sum)[T][STRIP]) const {
        vi total[T][STRIP] = {};
        GS_UNROLL(1)
        for (int first = 0; first < Run / 4; first += depth) {
            vi part[T][STRIP] = {};
            GS_UNROLL(8)
            for (int k = 0; k < depth; k++) GS_EACH_SUM {
                part[t][r] = Dot::add(part[t][r], code[first + k][r], splat_int(input[t][index].code[first + k]));
                pin(part[t][r]);
            }
            GS_EACH_SUM total[t][r] += Dot::scaled(part[t][r], scale[first / (Sub / 4)][r]);
        }
        GS_EACH_SUM {
            vi shifted = {};
            if constexpr (HasMin || Dot::is_unsigned)
                for (int p = 0; p < pairs; p++) shifted += dot2(shift[p][r], splat_int(input[t][index].sums[p]));
            const float step = input[t][index].d;
            sum[t][r] = fma(to_float(HasMin ? total[t][r] : total[t][r] - shifted), d[r] * step, sum[t][r]);
            if constexpr (HasMin) sum[t][r] = fma(to_float(shifted), dmin[r] * step, sum[t][r]);
        }
    }

#undef GS_EACH_SUM

    static void multiply(const Strip& strip, const Panel* panels, const Input* inputs, int64_t runs) {
        in_tiles<tile>(strip.count, [&](auto size, int64_t i) {
            constexpr int T = decltype(size)::value;
            const Input* input[T];
            for (int t = 0; t < T; t++) input[t] = inputs + strip.token(i + t) * runs;
            vf sum[T][STRIP] = {};
            strip.prefetch(i, T);
            for (int64_t index = 0; index < runs; index++) panels[index].apply(input, index, sum);
            strip.write(i, sum);
        });
    }
};

// Formats share a kernel where their codes span the same power of two.
constexpr int span_class(int span) { return span <= 16 ? 16 : span <= 32 ? 32 : span <= 64 ? 64 : span <= 128 ? 128 : 256; }

template <class F>
void matmul_int8(Pool& pool, const Matmul& job) {
    typedef Panel<F::size == 256 ? 256 : 32, F::sub, span_class(F::highest - F::lowest), bool(F::has_min)> P;
    const int64_t runs = job.weights.columns / P::run;
    auto* inputs = (typename P::Input*)scratch(Scratch::call, job.input_rows * runs * sizeof(typename P::Input));
    for_each_row(pool, job.input_rows, job.weights.columns, [&](int64_t row) {
        for (int64_t i = row * runs; i < (row + 1) * runs; i++) inputs[i].round(job.input + i * P::run);
    });
    for_each_strip(pool, job, [&](const Strip& strip) {
        P* panels = (P*)scratch(Scratch::task, runs * sizeof(P));
        for (int i = 0; i < STRIP * LANES; i++) {
            Bytes row = row_at(strip.weights, strip.row + i);
            for (int64_t index = 0; index < runs; index++)
                panels[index].template unpack<F>(row, index, job.weights.tables.codebook, i / LANES, i % LANES);
        }
        for (int64_t index = 0; index < runs; index++) panels[index].template add_bias<F>();
        P::multiply(strip, panels, inputs, runs);
    });
}

void matmul(Pool& pool, const Matmul& job) {
    switch (job.round_input ? job.weights.type : F32) {
#define X(F, id) case id: return matmul_int8<F>(pool, job);
        GS_FORMATS(X)
#undef X
    }
    matmul_float(pool, job);
}
