// Matmul by COARSE weights. Activations get the same rotation, which cancels in the product, and seven bits.

constexpr int COARSE_INPUT_TOP = 63;

void round_coarse_input(const float* x, bool paired, NarrowRow& out) {
    fetch_ahead(x, 4 * NARROW_RUN);
    int padded[LANES + NARROW_RUN];
    store((float*)padded, vf{});
    int* codes = padded + LANES;
    out.scale = rotate_and_round(x, COARSE_INPUT_TOP, codes);
    vi starts = {};
    for (int i = 0; i < NARROW_RUN; i += LANES) {
        const vi word = (lane_numbers(AllLanes()) + i) >> 2;
        const vi is_in_second_word = paired ? ((word & 1) == 1) & ((word & 7) < PAIRED_WORDS) : vi{};
        starts += broadcast_start(load<vi>(codes + i), load<vi>(codes + i - 4), is_in_second_word);
    }
    int start = 0;
    for (int lane = 0; lane < LANES; lane++) start += starts[lane];
    out.start = start;
    for (int i = 0; i < NARROW_RUN; i++) ((signed char*)out.codes)[i] = codes[i];
}

// A packed strip is one NarrowStrip for each block of its rows.
void pack_coarse(const Matrix& m, int64_t row, NarrowStrip* out) {
    for (int64_t index = 0; index < m.columns / NARROW_RUN; index++) {
        for (int r = 0; r < STRIP; r++) {
            auto block = [&](int lane) { return row_at(m, row + r * LANES + lane) + index * sizeof(CoarseBlock); };
            for (int lane = 0; lane < LANES; lane++) __builtin_memcpy((float*)&out[index].scale[r] + lane, block(lane), 4);
            for (int k = 0; k < NARROW_WORDS; k += LANES) {
                vf square[LANES];
                for (int lane = 0; lane < LANES; lane++) square[lane] = load(block(lane) + offsetof(CoarseBlock, codes) + 4 * k);
                transpose(square);
                for (int i = 0; i < LANES; i++) out[index].codes[k + i][r] = as_int(square[i]);
            }
        }
        out[index].add_bias(NARROW_WORDS, is_zen());
    }
}

typedef TiledInputs<NarrowRow, NARROW_TILE> CoarseInputs;

template <bool Paired>
GS_APART void multiply_coarse(const Strip& strip, const NarrowStrip* weights, const CoarseInputs& inputs) {
    in_tiles<NARROW_TILE>(strip.count, [&](auto size, int64_t i) {
        constexpr int T = decltype(size)::value;
        const NarrowRow* rows = inputs.at(strip, i);
        vf sum[T][STRIP];
        GS_UNROLL(8)
        for (int t = 0; t < T; t++) GS_UNROLL(2) for (int r = 0; r < STRIP; r++) sum[t][r] = vf{};
        strip.prefetch(i, T, strip.count);
        strip.fetch_outputs(i, T);
        for (int64_t index = 0; index < inputs.runs; index++, rows += NARROW_TILE)
            add_narrow_run<Dot4<32>, T, Paired>(weights[index], rows, NARROW_WORDS, sum, (const char*)(rows + RUNS_AHEAD * NARROW_TILE));
        for (int t = 0; t < T; t++) strip.write(i + t, sum[t]);
    });
}

void matmul_coarse(Pool& pool, const Matmul& job) {
    const int64_t runs = job.weights.columns / NARROW_RUN;
    const bool paired = is_zen();
    const CoarseInputs inputs(pool, job, NARROW_RUN, [=](const float* x, NarrowRow& out) { round_coarse_input(x, paired, out); });
    for_each_strip(pool, job, runs * sizeof(NarrowStrip), [&](const Strip& strip) {
        const NarrowStrip* weights = (const NarrowStrip*)strip.data();
        if (!job.packed) {
            NarrowStrip* room = (NarrowStrip*)scratch(Scratch::task, runs * sizeof(NarrowStrip));
            pack_coarse(strip.weights, strip.row, room);
            weights = room;
        }
        if (paired) multiply_coarse<true>(strip, weights, inputs);
        else multiply_coarse<false>(strip, weights, inputs);
    });
}
