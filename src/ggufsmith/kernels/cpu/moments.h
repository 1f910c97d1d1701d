// The second moments of a matrix's inputs, from values rounded to six bits, which multiply three to four times as
// fast as floats. Each column has a scale for every run of tokens. The rounding adds at most 2% to the diagonal,
// far less than a Hessian's damping does. Sums within a run are exact, so every instruction set gives the same bits.

constexpr int MOMENT_RUN = NARROW_RUN, MOMENT_RUNS = 4, MOMENT_TOP = 31, MOMENT_BAND = 64;

typedef Dot4<16> MomentDot;  // 63 * 31 is within what it allows for 16 * 127

// The words of a run that hold those tokens, in whole eights.
GS_FN int moment_words(int64_t tokens) { return 8 * cdiv(least(MOMENT_RUN, tokens), 32); }

// A strip of columns. A word holds the codes of four tokens.
struct MomentRun : NarrowStrip {
    vi broadcast_starts[STRIP];  // for when a column is the other side of the products

    void round(const float* x, int64_t stride, int64_t tokens, int64_t columns) {
        const int words = moment_words(tokens);
        const bool paired = is_zen();
        for (int r = 0; r < STRIP; r++) {
            const int64_t count = columns - r * LANES;
            vf value[MOMENT_RUN];
            for (int i = 0; i < 4 * words; i++) value[i] = i < tokens && count > 0 ? load(x + i * stride + r * LANES, count) : vf{};
            vi top = {};
            raise_amax(top, value, 4 * words);  // a NaN spoils the scale
            const vf inverse = ratio(splat(MOMENT_TOP), as_float(top));
            vi starts = {};
            vi before[4] = {};
            for (int k = 0; k < words; k++) {
                vu word = {};
                for (int i = 0; i < 4; i++) {
                    const vi code = to_int(round_within(value[4 * k + i] * inverse, -MOMENT_TOP, MOMENT_TOP));
                    starts += broadcast_start(code, before[i], splat_int(ends_pair(k, paired)));
                    before[i] = code;
                    word |= (vu)(code & 255) << 8 * i;
                }
                codes[k][r] = (vi)word;
            }
            broadcast_starts[r] = starts;
            scale[r] = as_float(top) * (1.0f / MOMENT_TOP);
        }
        add_bias(words, paired);
    }

    // Writes every column as a row of the other side, [HEIGHT].
    void to_rows(int words, NarrowRow* out) const {
        const bool paired = is_zen();
        for (int r = 0; r < STRIP; r++, out += LANES) {
            for (int k = 0; k < words; k += LANES) {
                vf square[LANES];
                for (int i = 0; i < LANES; i++) square[i] = (vf)((vb)codes[k + i][r] - lane_bias(k + i, paired));
                transpose(square);
                for (int lane = 0; lane < LANES; lane++) store((float*)out[lane].codes + k, square[lane]);
            }
            for (int lane = 0; lane < LANES; lane++) {
                out[lane].start = broadcast_starts[r][lane];
                out[lane].scale = scale[r][lane];
            }
        }
    }
};

// `ahead` is the part of the next strip that this tile asks for.
template <bool Paired>
GS_APART void add_moment_run(const NarrowRow* rows, const MomentRun& strip, int words, vf (*sum)[STRIP], const char* ahead) {
    add_narrow_run<MomentDot, NARROW_TILE, Paired>(strip, rows, words, sum, ahead);
}

// Those rows of the result, from the diagonal on. `rounded` is [strip][run].
void add_moment_band(const MomentRun* rounded, int64_t tokens, int64_t columns, int64_t top, float* c) {
    const int64_t runs = cdiv(tokens, MOMENT_RUN), rows = least(MOMENT_BAND, columns - top);
    const auto add_run = is_zen() ? add_moment_run<true> : add_moment_run<false>;
    auto words = [=](int64_t run) { return moment_words(tokens - run * MOMENT_RUN); };
    NarrowRow* band = (NarrowRow*)scratch(Scratch::task, runs * MOMENT_BAND * sizeof(NarrowRow));  // [run][row]
    for (int64_t row = 0; row < rows; row += HEIGHT)
        for (int64_t run = 0; run < runs; run++) rounded[(top + row) / HEIGHT * runs + run].to_rows(words(run), band + run * MOMENT_BAND + row);
    for (int64_t left = top; left < columns; left += HEIGHT)
        for (int64_t row = 0; row < rows; row += NARROW_TILE) {
            float* out = c + (top + row) * columns + left;
            for (int t = 0; t < NARROW_TILE; t++) fetch_strip_row(out + t * columns);
            vf sum[NARROW_TILE][STRIP] = {};
            const MomentRun* strip = rounded + left / HEIGHT * runs;
            for (int64_t run = 0; run < runs; run++) {
                const char* ahead = (const char*)(strip + runs + run) + row * sizeof(MomentRun) / MOMENT_BAND;
                add_run(band + run * MOMENT_BAND + row, strip[run], words(run), sum, ahead);
            }
            add_tile(sum, rows - row, columns - left, out, columns);
        }
}

void add_moments(Pool& pool, const float* x, int64_t tokens, int64_t columns, float* c) {
    for (int64_t from = 0; from < tokens; from += MOMENT_RUNS * MOMENT_RUN) {
        const int64_t count = least(MOMENT_RUNS * MOMENT_RUN, tokens - from), runs = cdiv(count, MOMENT_RUN), strips = cdiv(columns, HEIGHT);
        MomentRun* rounded = (MomentRun*)scratch(Scratch::call, strips * runs * sizeof(MomentRun));
        parallel(pool, runs * cdiv(strips, 16), [&](int64_t task) {
            const int64_t run = task % runs, first = task / runs * 16;
            for (int64_t strip = first; strip < least(first + 16, strips); strip++)
                rounded[strip * runs + run].round(x + (from + run * MOMENT_RUN) * columns + strip * HEIGHT, columns, count - run * MOMENT_RUN, columns - strip * HEIGHT);
        });
        parallel(pool, cdiv(columns, MOMENT_BAND), [&](int64_t band) { add_moment_band(rounded, count, columns, band * MOMENT_BAND, c); });
    }
}
