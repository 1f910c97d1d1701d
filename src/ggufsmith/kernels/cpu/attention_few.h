// Attention for too few queries to fill the lanes. A lane holds one key, and then one column of the
// values. Each sum takes the terms of attention_tiles.h in the same order, and so has the same bits.

constexpr int FEW_QUERIES = LANES / 2, KEY_VECTORS = KEY_TILE / LANES;

// A tile of keys or values, in vectors that end in zeros. With Halves it is read where it lies.
template <bool Halves>
struct CacheTile {
    Bytes cells;
    const float* decoded;
    int64_t size;

    GS_FN CacheTile(const Queries& own, Bytes cache, int64_t size, int64_t key, int64_t keys, float* room)
        : cells(cache + own.cell(key) * 2 * size), decoded(room), size(size) {
        if (!Halves) own.decode(cache, size, key, keys, room);
    }

    GS_FN vf operator()(int64_t j, int64_t k) const {
        if (!Halves) return load(decoded + j * size + k, size - k);
        vh bits;
        Bytes at = cells + 2 * (j * size + k);
        fetch_ahead(at, 1);
        __builtin_memcpy(&bits, at, sizeof bits);
        return halves_to_floats(bits);
    }
};

// The queries from `first` on.
template <bool Halves>
void attend_few(const Queries& own, int64_t first) {
    const Attention& a = own.a;
    const int64_t count = a.tokens * own.group - first, width = cdiv(a.value_size, LANES), depth = cdiv(a.key_size, LANES) * LANES;
    const int64_t kept = count * (width * LANES + depth);
    vf* mixed = (vf*)scratch(Scratch::task, 4 * (kept + KEY_TILE * (a.key_size + a.value_size)));
    float *queries = (float*)(mixed + count * width), *room = queries + count * depth;
    __builtin_memset(mixed, 0, 4 * kept);

    float top[FEW_QUERIES], total[FEW_QUERIES];
    for (int64_t i = 0; i < count; i++) {
        const float* q = a.queries + own.row(first + i) * a.key_size;
        for (int64_t k = 0; k < a.key_size; k++) queries[i * depth + k] = q[k] * a.scale;
        const vf sink = splat(a.sinks ? a.sinks[own.head(first + i)] : HIDDEN), highest = vmax(sink, splat(-INFINITE));
        top[i] = highest[0], total[i] = exp_negative(sink - highest)[0];
    }
    const vi lanes = lane_numbers(AllLanes());

    for (int64_t key = own.first_key(first), end = own.end(first + count - 1); key < end; key += KEY_TILE) {
        const int64_t keys = least(KEY_TILE, end - key);
        if (a.mask && own.all_masked(first, count, key, keys)) continue;
        vf score[FEW_QUERIES][KEY_VECTORS], rescale[FEW_QUERIES];
        const CacheTile<Halves> key_tile(own, a.keys, a.key_size, key, keys, room);
        for (int v = 0; v * LANES < keys; v++)
            for (int64_t k = 0; k < depth; k += LANES) {
                vf square[LANES];
                GS_UNROLL(16)
                for (int lane = 0; lane < LANES; lane++) square[lane] = key_tile(least(v * LANES + lane, keys - 1), k);
                transpose(square);
                for (int64_t i = 0; i < count; i++) {
                    vf sum = k ? score[i][v] : vf{};
                    GS_UNROLL(16)
                    for (int c = 0; c < LANES; c++) sum = fma(square[c], splat(queries[i * depth + k + c]), sum);
                    score[i][v] = sum;
                }
            }
        for (int64_t i = 0; i < count; i++) {
            vf highest = splat(top[i]), *s = score[i];
            const vf slope = splat(a.slopes ? a.slopes[own.head(first + i)] : 0);
            const int back = own.position(first + i) - key;
            GS_UNROLL(1)
            for (int j = 0; j < keys; j += LANES) {
                const vi distance = back - j - lanes;
                vf biased = own.biased(s[j / LANES], distance, slope);
                if (a.mask) biased += load(own.mask(first + i) + key + j, keys - j);
                s[j / LANES] = lanes < int(keys - j) ? own.within_reach(biased, distance) : splat(HIDDEN);
                highest = vmax(highest, s[j / LANES]);
            }
            float new_top = highest[0];
            for (int lane = 1; lane < LANES; lane++) new_top = new_top > highest[lane] ? new_top : highest[lane];
            rescale[i] = exp_negative(splat(top[i] - new_top));
            top[i] = new_top;
            GS_UNROLL(1)
            for (int v = 0; v * LANES < keys; v++) s[v] = exp_negative(s[v] - new_top);
            float running = total[i] * rescale[i][0];
            for (int64_t j = 0; j < keys; j++) running += ((float*)s)[j];
            total[i] = running;
        }
        const CacheTile<Halves> value_tile(own, a.values, a.value_size, key, keys, room);
        in_tiles<LANES == 16 ? 4 : 2>(count, [&](auto height, int64_t i) {
            in_tiles<4>(width, [&](auto size, int64_t v) {
                constexpr int T = decltype(height)::value, R = decltype(size)::value;
                vf sum[T][R];
                for (int t = 0; t < T; t++)
                    for (int r = 0; r < R; r++) sum[t][r] = mixed[(i + t) * width + v + r] * rescale[i + t];
                accumulate_each([&](int64_t j, int r) { return value_tile(j, (v + r) * LANES); }, keys,
                                [&](int t, int64_t j) { return ((float*)score[i + t])[j]; }, sum);
                for (int t = 0; t < T; t++)
                    for (int r = 0; r < R; r++) mixed[(i + t) * width + v + r] = sum[t][r];
            });
        });
    }

    for (int64_t i = 0; i < count; i++)
        for (int64_t v = 0; v < width; v++)
            store(a.output + own.row(first + i) * a.value_size + v * LANES, mixed[i * width + v] / (total[i] == 0 ? 1 : total[i]), a.value_size - v * LANES);
}
