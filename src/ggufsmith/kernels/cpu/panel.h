// One run of a strip as int8, and the kernel that serves every format. Activations are rounded to
// int8 in the runs that llama.cpp uses on a CPU: 256 values for the 256-weight formats, 32 for the
// rest. Sums within a run are exact integers, so they may be taken in any order.

// With Starts, the sums of products start from the values that cancel the bias of the weights' codes.
template <int Run, int Sub, bool Starts>
struct RoundedRun {
    enum : int { subs = Run / Sub, pairs = (subs + 1) / 2 };
    int code[Run / 4];
    int sums[Starts ? subs : pairs];  // of each sub-block's codes: times -bias, or as int16
    int total;
    float d;

    GS_APART void round(const float* x, int bias) {
        vi top = {};
        for (int i = 0; i < Run; i += LANES) top = vmax(top, as_int(magnitude(load(x + i))));
        const float amax = amax_value(top), inverse = amax > 1e-30f ? 127 / amax : 0;
        d = Run == 32 ? half_value(half_bits(splat(amax / 127)))[0] : amax / 127;
        d += amax - amax;  // a value that is not finite must spoil the result, not vanish from it
        int whole[Run];
        for (int i = 0; i < Run; i += LANES) {
            fetch_ahead(x + i, 1);
            store((float*)whole + i, as_float(to_int(round_within(load(x + i) * inverse, -127, 127))));
        }
        for (int i = 0; i < Run; i++) ((signed char*)code)[i] = whole[i];

        int word_sums[Run / 4 + LANES];
        for (int k = 0; k < Run / 4; k += LANES) store((float*)word_sums + k, as_float(sum_bytes(load<vi>(code + k, Run / 4 - k))));
        short sum[2 * pairs] = {};
        int all = 0;
        for (int s = 0; s < subs; s++) {
            int part = 0;
            for (int k = 0; k < Sub / 4; k++) part += word_sums[s * Sub / 4 + k];
            sum[s] = part;
            all += part;
            if constexpr (Starts) sums[s] = -bias * part;
        }
        total = all;
        if constexpr (!Starts) __builtin_memcpy(sums, sum, sizeof sums);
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
    typedef Dot4<Span> Dot;
    static constexpr bool starts = Dot::is_unsigned && Dot::is_wide && !HasMin, shifted = HasMin || (Dot::is_unsigned && !starts);
    typedef RoundedRun<Run, Sub, starts> Input;
    enum : int { run = Run, subs = Input::subs, pairs = Input::pairs, depth = Dot::depth < Sub / 4 ? Dot::depth : Sub / 4 };
    enum : int { tile = LANES == 16 ? 6 : 4, has_min = HasMin, folded = Folds, step = Folds ? 8 : depth };
    typedef TiledInputs<Input, tile> Inputs;

    vi codes[Run / 4][STRIP];
    vi scales[subs][STRIP];
    // Where `shifted`, what multiplies each sub-block's sum of activations, as int16: its minimum, or
    // the bias that made its codes unsigned.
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
            for (int p = 0; shifted && p < pairs; p++) shifts[p][r] = (vi)((shift[2 * p] & 0xffff) | shift[2 * p + 1] << 16);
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

    // Adds the products of Words words of codes to the sums. They are words `from` on of the step that starts at `first`.
    template <int Words, int T, class Weights>
    static GS_FN void add_words(const Weights& w, const Input* input, int first, int from, vi (&sums)[T][STRIP]) {
        GS_UNROLL(8)
        for (int k = from; k < from + Words; k++) GS_EACH_SUM {
            sums[t][r] = Dot::add(sums[t][r], w.code(first, k, r), splat_int((input[t].code + first)[k]));
            pin(sums[t][r]);
        }
    }

    // Adds a run's scaled sums of products, less its shifts, to the results.
    template <int T, class Weights>
    static GS_FN void add_totals(const Weights& w, const Input* input, const vi (&total)[T][STRIP], vf (*sum)[STRIP]) {
        GS_EACH_SUM {
            vi shift = {};
            GS_UNROLL(8)
            for (int p = 0; p < (shifted ? pairs : 0); p++) shift += dot2(w.shift(p, r), splat_int(input[t].sums[p]));
            const float step = input[t].d;
            vf next = fma(to_float(HasMin ? total[t][r] : total[t][r] - shift), w.factor(r) * step, sum[t][r]);
            if constexpr (HasMin) next = fma(to_float(shift), w.min_factor(r) * step, next);
            sum[t][r] = next;
        }
    }

    // The weights are a panel, or anything that reads as one, in runs of `step` words.
    template <int T, class Weights>
    static GS_FN void apply(const Weights& w, const Input* __restrict input, vf (*__restrict sum)[STRIP]) {
        vi total[T][STRIP];
        GS_EACH_SUM total[t][r] = splat_int(Weights::folded && starts ? -FOLDED_BIAS * input[t].total : 0);
        GS_UNROLL(1)
        for (int first = 0; first < Run / 4; first += Weights::step) {
            w.reach(first);
            if constexpr (T == tile) fetch_share<T * sizeof(Input), Run / 4 / Weights::step>(input + RUNS_AHEAD * 256 / Run * tile, first / Weights::step);
            GS_UNROLL(8)
            for (int from = 0; from < Weights::step; from += depth) {
                if constexpr (Weights::folded) {
                    add_words<depth>(w, input, first, from, total);
                } else {
                    const unsigned s = unsigned(first + from) / (Sub / 4);
                    vi part[T][STRIP];
                    GS_EACH_SUM part[t][r] = splat_int(starts ? input[t].sums[s] : 0);
                    add_words<depth>(w, input, first, from, part);
                    GS_EACH_SUM total[t][r] += Dot::scaled(part[t][r], Run == 32 ? Dot::multiplier(splat_int(1)) : w.scale(s, r));
                }
            }
        }
        add_totals(w, input, total, sum);
    }

    // Inlined in a loop over runs, it would have the results copied to the stack and back.
    GS_APART void apply_to_tile(const Input* input, vf (*sum)[STRIP]) const { apply<tile>(*this, input, sum); }

    // The panels are runs `first` to `first + count`. Sums wait in `kept` for the runs after those.
    static GS_APART void multiply(const Strip& strip, const Panel* panels, int64_t first, int64_t count, const Inputs& inputs, vf (*kept)[STRIP]) {
        const bool is_last = first + count == inputs.runs;
        in_tiles<tile>(strip.count, [&](auto size, int64_t i) {
            constexpr int T = decltype(size)::value;
            const Input* input = inputs.at(strip, i) + first * tile;
            vf (*sum)[STRIP] = strip.count > FEW_TOKENS ? kept : kept + i;
            if (first == 0) GS_EACH_SUM sum[t][r] = vf{};
            if (strip.count > FEW_TOKENS) {
                strip.prefetch(i, T, strip.count);
                strip.fetch_outputs(i, T);
            }
            for (int64_t index = 0; index < count; index++, input += tile) {
                if constexpr (T == tile && Run == 256) panels[index].apply_to_tile(input, sum);
                else apply<T>(panels[index], input, sum);
            }
            if (!is_last) return;
            GS_UNROLL(1)
            for (int t = 0; t < T; t++) strip.write(i + t, sum[t]);
        });
    }

#undef GS_EACH_SUM
#undef GS_FIELD
};

// Formats share a kernel where their codes span the same power of two.
constexpr int span_class(int span) { return span <= 16 ? 16 : span <= 32 ? 32 : span <= 64 ? 64 : span <= 128 ? 128 : 256; }

// Folding pays where whole bytes multiply as fast as narrow codes, and needs them unsigned.
template <class F> constexpr bool FOLDS = false;
template <> constexpr bool FOLDS<Q2_K> = Dot4<256>::is_unsigned;
template <> constexpr bool FOLDS<Q3_K> = Dot4<256>::is_unsigned;

template <class F>
using PanelOf = Panel<F::size == 256 ? 256 : 32, F::sub, span_class(F::highest - F::lowest), bool(F::has_min), FOLDS<F>>;
