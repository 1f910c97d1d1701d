// Dot products of runs of 256 narrow codes, with one scale for a run. The codes of one side are in lanes, and within
// ±31. Those of the other are broadcast, and within ±63. A word holds four codes. Sums are exact.
//
// Zen 4 multiplies one vector in a cycle, and can add another beside it. So there, words are `paired`, by
// Winograd's inner product, which trades a multiplication for two additions:
//     (u1 + a2) * (u2 + a1) = u1 * a1 + u2 * a2 + u1 * u2 + a1 * a2
// Each of the last two terms belongs to one side, which cancels it by the value that its sums start from.

constexpr int NARROW_RUN = 256, NARROW_WORDS = NARROW_RUN / 4, NARROW_TILE = LANES == 16 ? 8 : 4;

// Of each eight words. That keeps the multiplier and the adder about equally busy.
constexpr int PAIRED_WORDS = 6;

GS_FN constexpr bool ends_pair(int word, bool paired) { return paired && word % 2 == 1 && word % 8 < PAIRED_WORDS; }

// What the codes in lanes are stored above their values, so that the instruction's unsigned operand is not negative.
GS_FN constexpr unsigned char lane_bias(int word, bool paired) { return ends_pair(word, paired) ? 96 : Dot4<32>::is_unsigned ? 32 : 0; }

// The side that is in lanes.
struct NarrowStrip {
    vi codes[NARROW_WORDS][STRIP];
    vi start[STRIP];
    vf scale[STRIP];

    // Readies the signed codes of the first `words` for `add_narrow_run`.
    GS_FN void add_bias(int words, bool paired) {
        for (int r = 0; r < STRIP; r++) {
            vi own_terms = {};
            for (int k = 0; k < words; k++) {
                codes[k][r] = (vi)((vb)codes[k][r] + lane_bias(k, paired));
                if (ends_pair(k, paired)) own_terms = Dot4<32>::add(own_terms, codes[k][r], codes[k - 1][r]);
            }
            start[r] = -own_terms;
        }
    }
};

// What broadcast codes, one in each lane, add to their side's start. `before` are the codes four places earlier.
GS_FN vi broadcast_start(vi code, vi before, vi is_in_second_word) {
    const vi surplus = is_in_second_word != 0 ? before + int(lane_bias(1, true)) : splat_int(lane_bias(0, false));
    return -code * surplus;
}

// The side that is broadcast.
struct NarrowRow {
    int codes[NARROW_WORDS];
    int start;
    float scale;
};

#define GS_EACH_SUM GS_UNROLL(8) for (int t = 0; t < T; t++) GS_UNROLL(2) for (int r = 0; r < STRIP; r++)

// Adds the products of rows[t] and the strip to sum[t], over `words`, a multiple of 8. Meanwhile it asks for as many
// bytes as the rows have, from `ahead` on.
template <class Dot, int T, bool Paired>
GS_FN void add_narrow_run(const NarrowStrip& strip, const NarrowRow* rows, int words, vf (*sum)[STRIP], const char* ahead) {
    vi total[T][STRIP];
    GS_EACH_SUM total[t][r] = strip.start[r] + rows[t].start;
    GS_UNROLL(1)
    for (int first = 0; first < words; first += 8) {
        fetch_share<T * sizeof(NarrowRow), NARROW_WORDS / 8>(ahead, first / 8);
        const auto* codes = strip.codes + first;
        auto word = [&](int t, int k) { return splat_int((rows[t].codes + first)[k]); };
        GS_UNROLL(2)
        for (int from = 0; from < 8; from += Dot::depth) {
            vi part[T][STRIP] = {};
            GS_UNROLL(8)
            for (int k = from; k < from + Dot::depth; k++) {
                if (ends_pair(k, Paired)) continue;
                GS_EACH_SUM {
                    vi& running = Dot::is_wide ? total[t][r] : part[t][r];
                    if (ends_pair(k + 1, Paired))
                        running = Dot::add(running, (vi)((vb)codes[k + 1][r] + (vb)word(t, k)), (vi)((vb)codes[k][r] + (vb)word(t, k + 1)));
                    else
                        running = Dot::add(running, codes[k][r], word(t, k));
                    pin(running);
                }
            }
            if constexpr (!Dot::is_wide) GS_EACH_SUM total[t][r] += Dot::scaled(part[t][r], Dot::multiplier(splat_int(1)));
        }
    }
    GS_EACH_SUM sum[t][r] = fma(to_float(total[t][r]), strip.scale[r] * rows[t].scale, sum[t][r]);
}

#undef GS_EACH_SUM
