// One run of a strip as int8, and the kernel that serves every format. Activations are rounded to
// int8 in the runs that llama.cpp uses on a CPU: 256 values for the 256-weight formats, 32 for the
// rest. Sums within a run are exact integers, so they may be taken in any order.

template <int Run, int Sub>
struct RoundedRun {
    enum : int { subs = Run / Sub, pairs = (subs + 1) / 2 };
    int code[Run / 4];
    int sums[pairs];  // of each sub-block's codes, as int16
    int total;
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
        total = 0;
        for (int s = 0; s < subs; s++) {
            int part = 0;
            for (int i = 0; i < Sub; i++) part += whole[s * Sub + i];
            sum[s] = part, total += part;
        }
        __builtin_memcpy(code, narrow, sizeof code);
        __builtin_memcpy(sums, sum, sizeof sums);
    }
};

// Padded to whole vectors, so that a transposition puts each row's group in its own lane.
struct alignas(64) PaddedGroup { Group group; };
#define GS_FIELD(name) int(offsetof(Group, name) / 4)

// The groups of one run of a vector of rows.
template <class F, int Groups>
void unpack_groups(const Matrix& m, int64_t row, int64_t index, PaddedGroup (*out)[LANES]) {
    constexpr int groups = F::size / 32;
    const Codebook codebook = m.tables.codebook;
    GS_UNROLL(1)
    for (int lane = 0; lane < LANES; lane++) {
        Bytes block = row_at(m, row + lane) + index * Groups / groups * F::bytes;
        GS_UNROLL(8)
        for (int g = 0; g < Groups; g++) {
            // The compiler takes a group's words as one vector if it is asked for one, and shares no loads between groups.
            typedef unsigned Words __attribute__((vector_size(32)));
            asm volatile("" : "+r"(block));
            Group from, &to = out[g][lane].group;
            F::unpack(block, Groups > 1 ? g : index % groups, codebook, from);
            const unsigned* w = from.word;
            *(Words*)to.word = Words{w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]};
            to.d = from.d;
            if (F::has_min) to.dmin = from.dmin, to.min[0] = from.min[0], to.min[1] = from.min[1];
            to.scale[0] = from.scale[0], to.scale[1] = from.scale[1];
        }
    }
}

// Up to this many tokens, a strip is unpacked a span at a time, which stays in the nearest cache.
constexpr int FEW_TOKENS = 32;

// With Folds, a code times its sub-scale plus FOLDED_BIAS fits a byte, and the kernel scales nothing.
constexpr int FOLDED_BIAS = 124;

template <int Run, int Sub, int Span, bool HasMin, bool Folds>
struct Panel {
    typedef RoundedRun<Run, Sub> Input;
    typedef Dot4<Span> Dot;
    enum : int { run = Run, subs = Input::subs, pairs = Input::pairs, depth = Dot::depth < Sub / 4 ? Dot::depth : Sub / 4 };
    enum : int { tile = LANES == 16 ? 6 : 4, has_min = HasMin, folded = Folds, step = Folds ? 8 : depth };

    vi codes[Run / 4][STRIP];
    vi scales[subs][STRIP];
    // What multiplies each sub-block's sum of activations, as int16: its minimum, or the bias that
    // made its codes unsigned.
    vi shifts[pairs][STRIP];
    vf d[STRIP], dmin[STRIP];

    GS_FN vi code(int first, int k, int r) const { return codes[first + k][r]; }
    GS_FN vi scale(int s, int r) const { return scales[s][r]; }
    GS_FN vi shift(int p, int r) const { return shifts[p][r]; }
    GS_FN vf factor(int r) const { return d[r]; }
    GS_FN vf min_factor(int r) const { return dmin[r]; }
    GS_FN void reach(int) const {}

    template <class F>
    static constexpr unsigned char bias = Dot::is_unsigned ? -F::lowest : 0;

    typedef void (*Unpack)(const Matrix&, int64_t, int64_t, PaddedGroup (*)[LANES]);

    GS_APART void fill(Unpack unpack, unsigned char bias, const Matrix& m, int64_t row, int64_t index) {
        GS_UNROLL(1)
        for (int r = 0; r < STRIP; r++) {
            PaddedGroup groups[Run / 32][LANES];
            vu shift[2 * pairs];
            shift[2 * pairs - 1] = vu{};
            unpack(m, row + r * LANES, index, groups);
            GS_UNROLL(1)
            for (int g = 0; g < Run / 32; g++) {
                vf field[16];
                GS_UNROLL(4)
                for (int first = 0; first < 16; first += LANES) {
                    GS_UNROLL(16)
                    for (int lane = 0; lane < LANES; lane++) field[first + lane] = ((const vf*)&groups[g][lane])[first / LANES];
                    transpose(field + first);
                }
                for (int k = 0; k < 8; k++) codes[8 * g + k][r] = (vi)((vb)field[k] + bias);
                for (int h = 0; h < 32 / Sub; h++) {
                    const vi scale = as_int(field[GS_FIELD(scale) + h]);
                    scales[g * 32 / Sub + h][r] = Dot::multiplier(scale);
                    shift[g * 32 / Sub + h] = HasMin ? (vu)field[GS_FIELD(min) + h] : (vu)(scale * int(bias));
                }
                d[r] = field[GS_FIELD(d)], dmin[r] = HasMin ? -field[GS_FIELD(dmin)] : vf{};
            }
            for (int p = 0; p < pairs; p++) shifts[p][r] = (vi)((shift[2 * p] & 0xffff) | shift[2 * p + 1] << 16);
        }
    }

    // Every byte of the result is in range, so the carries between them cancel.
    static GS_FN vi fold(vi code, vi scale, int bias) {
        return (vi)((vu)code * (vu)scale + (HasMin ? vu{} : (vu)(FOLDED_BIAS - bias * scale) * 0x01010101u));
    }

    GS_FN void fold(int bias) {
        for (int s = 0; Folds && s < subs; s++)
            for (int r = 0; r < STRIP; r++) {
                const vi scale = scales[s][r];
                for (int k = s * Sub / 4; k < (s + 1) * Sub / 4; k++) codes[k][r] = fold(codes[k][r], scale, bias);
            }
    }

#define GS_EACH_SUM GS_UNROLL(6) for (int t = 0; t < T; t++) GS_UNROLL(2) for (int r = 0; r < STRIP; r++)

    // The weights are a panel, or anything that reads as one, in runs of `step` words.
    template <int T, class Weights>
    static GS_FN void apply(const Weights& w, const Input* const* input, int64_t index, vf (*sum)[STRIP]) {
        vi total[T][STRIP] = {};
        GS_UNROLL(1)
        for (int first = 0; first < Run / 4; first += Weights::step) {
            w.reach(first);
            GS_UNROLL(8)
            for (int from = 0; from < Weights::step; from += depth) {
                vi part[T][STRIP] = {};
                GS_UNROLL(8)
                for (int k = from; k < from + depth; k++) GS_EACH_SUM {
                    vi& running = Weights::folded ? total[t][r] : part[t][r];
                    running = Dot::add(running, w.code(first, k, r), splat_int(input[t][index].code[first + k]));
                    pin(running);
                }
                if constexpr (!Weights::folded) GS_EACH_SUM total[t][r] += Dot::scaled(part[t][r], w.scale(unsigned(first + from) / (Sub / 4), r));
            }
        }
        vf next[T][STRIP];  // a store to `sum` would have the weights' factors loaded again
        GS_EACH_SUM {
            vi shifted = {};
            if constexpr (Weights::folded && !HasMin) shifted = splat_int(FOLDED_BIAS * input[t][index].total);
            else if constexpr (HasMin || Dot::is_unsigned) {
                GS_UNROLL(8)
                for (int p = 0; p < pairs; p++) shifted += dot2(w.shift(p, r), splat_int(input[t][index].sums[p]));
            }
            const float step = input[t][index].d;
            next[t][r] = fma(to_float(HasMin ? total[t][r] : total[t][r] - shifted), w.factor(r) * step, sum[t][r]);
            if constexpr (HasMin) next[t][r] = fma(to_float(shifted), w.min_factor(r) * step, next[t][r]);
        }
        GS_EACH_SUM sum[t][r] = next[t][r];
    }

#undef GS_EACH_SUM
#undef GS_FIELD

    // Adds `count` panels to the sums of the strip's tokens. `inputs` are those of the first panel, `runs` apart.
    static GS_APART void multiply(const Strip& strip, const Panel* panels, int64_t count, const Input* inputs, int64_t runs, vf (*sums)[STRIP]) {
        in_tiles<tile>(strip.count, [&](auto size, int64_t i) {
            constexpr int T = decltype(size)::value;
            const Input* input[T];
            for (int t = 0; t < T; t++) input[t] = inputs + strip.token(i + t) * runs;
            if (strip.count > FEW_TOKENS) strip.prefetch(i, T, strip.count);
            for (int64_t index = 0; index < count; index++) apply<T>(panels[index], input, index, sums + i);
        });
    }
};

// Formats share a kernel where their codes span the same power of two.
constexpr int span_class(int span) { return span <= 16 ? 16 : span <= 32 ? 32 : span <= 64 ? 64 : span <= 128 ? 128 : 256; }

// Only VNNI multiplies whole bytes as fast as narrow codes.
template <class F> constexpr bool FOLDS = false;
template <> constexpr bool FOLDS<Q2_K> = LANES == 16;
template <> constexpr bool FOLDS<Q3_K> = LANES == 16;

template <class F>
using PanelOf = Panel<F::size == 256 ? 256 : 32, F::sub, span_class(F::highest - F::lowest), bool(F::has_min), FOLDS<F>>;
