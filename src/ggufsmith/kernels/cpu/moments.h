// The second moments of a matrix's inputs, from values rounded to six bits, which multiply three to four times as
// fast as floats. Each column has a scale for every run of tokens. The rounding adds at most 2% to the diagonal,
// far less than a Hessian's damping does. Sums within a run are exact, so every instruction set gives the same bits.

constexpr int MOMENT_RUN = 256, MOMENT_RUNS = 4, MOMENT_TOP = 31, MOMENT_BAND = 64;
constexpr int MOMENT_TILE = LANES == 16 ? 8 : 4;

typedef Dot4<16> MomentDot;  // 63 * 31 is within what it allows for 16 * 127
constexpr int MOMENT_BIAS = MomentDot::is_unsigned ? MOMENT_TOP + 1 : 0;

// A strip of columns. A word holds the codes of four tokens.
struct MomentRun {
    vi codes[MOMENT_RUN / 4][STRIP];
    vi start[STRIP];  // cancels the bias of the other side's codes
    vf scale[STRIP];

    void round(const float* x, int64_t stride, int64_t tokens, int64_t columns) {
        for (int r = 0; r < STRIP; r++) {
            const int64_t count = columns - r * LANES;
            vf value[MOMENT_RUN];
            vi top = {}, total = {};
            for (int i = 0; i < MOMENT_RUN; i++) {
                value[i] = i < tokens && count > 0 ? load(x + i * stride + r * LANES, count) : vf{};
                top = vmax(top, as_int(magnitude(value[i])));  // as integers, so that a NaN spoils the scale
            }
            const vf inverse = ratio(splat(MOMENT_TOP), as_float(top));
            for (int k = 0; k < MOMENT_RUN / 4; k++) {
                vu word = {};
                for (int i = 0; i < 4; i++) {
                    const vi code = to_int(round_within(value[4 * k + i] * inverse, -MOMENT_TOP, MOMENT_TOP));
                    total += code, word |= (vu)(code & 255) << 8 * i;
                }
                codes[k][r] = (vi)word;
            }
            start[r] = total * -MOMENT_BIAS, scale[r] = as_float(top) * (1.0f / MOMENT_TOP);
        }
    }
};

// A few columns of one run, as the other side of the products.
struct MomentTile {
    int codes[MOMENT_RUN / 4][MOMENT_TILE];
    float scale[MOMENT_TILE];
};

#define GS_EACH_MOMENT GS_UNROLL(8) for (int t = 0; t < MOMENT_TILE; t++) GS_UNROLL(2) for (int r = 0; r < STRIP; r++)

GS_APART void add_run(const MomentTile& a, const MomentRun& b, int words, vf (*sum)[STRIP]) {
    vi total[MOMENT_TILE][STRIP];
    GS_EACH_MOMENT total[t][r] = b.start[r];
    GS_UNROLL(1)
    for (int first = 0; first < words; first += 8) {
        vi part[MOMENT_TILE][STRIP] = {};
        GS_UNROLL(8)
        for (int k = 0; k < 8; k++) GS_EACH_MOMENT {
            vi& running = MomentDot::is_wide ? total[t][r] : part[t][r];
            running = MomentDot::add(running, splat_int(a.codes[first + k][t]), b.codes[first + k][r]);
            pin(running);
        }
        if constexpr (!MomentDot::is_wide) GS_EACH_MOMENT total[t][r] += MomentDot::scaled(part[t][r], MomentDot::multiplier(splat_int(1)));
    }
    GS_EACH_MOMENT sum[t][r] = fma(to_float(total[t][r]), b.scale[r] * a.scale[t], sum[t][r]);
}

// Those rows of the result, from the diagonal on. `rounded` is [strip][run].
void add_moment_band(const MomentRun* rounded, int64_t tokens, int64_t columns, int64_t top, float* c) {
    const int64_t runs = cdiv(tokens, MOMENT_RUN), rows = least(MOMENT_BAND, columns - top), tiles = cdiv(rows, MOMENT_TILE);
    MomentTile* band = (MomentTile*)scratch(Scratch::task, tiles * runs * sizeof(MomentTile));
    for (int64_t i = 0; i < tiles * runs; i++) {
        const int64_t row = top + i / runs * MOMENT_TILE;
        const MomentRun& from = rounded[row / HEIGHT * runs + i % runs];
        for (int k = 0; k < MOMENT_RUN / 4; k++) {
            vb word[STRIP];
            for (int r = 0; r < STRIP; r++) word[r] = (vb)from.codes[k][r] + (unsigned char)MOMENT_BIAS;
            __builtin_memcpy(band[i].codes[k], (const int*)word + row % HEIGHT, sizeof band[i].codes[k]);
        }
        __builtin_memcpy(band[i].scale, (const float*)from.scale + row % HEIGHT, sizeof band[i].scale);
    }
    for (int64_t left = top; left < columns; left += HEIGHT)
        for (int64_t tile = 0; tile < tiles; tile++) {
            float* out = c + (top + tile * MOMENT_TILE) * columns + left;
            for (int t = 0; t < MOMENT_TILE; t++) __builtin_prefetch(out + t * columns), __builtin_prefetch(out + t * columns + HEIGHT - 1);
            vf sum[MOMENT_TILE][STRIP] = {};
            for (int64_t run = 0; run < runs; run++)
                add_run(band[tile * runs + run], rounded[left / HEIGHT * runs + run], cdiv(least(MOMENT_RUN, tokens - run * MOMENT_RUN), 4), sum);
            GS_EACH_MOMENT {
                float* at = out + t * columns + r * LANES;
                const int64_t count = columns - left - r * LANES;
                if (tile * MOMENT_TILE + t < rows && count > 0) store(at, load(at, count) + sum[t][r], count);
            }
        }
}

#undef GS_EACH_MOMENT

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
