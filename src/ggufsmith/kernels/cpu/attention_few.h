// Attention for too few queries to fill the lanes. A lane holds one key, and then one column of the
// values. Each sum takes the terms of attention_tiles.h in the same order, and so has the same bits.

constexpr int FEW_QUERIES = LANES / 2, KEY_VECTORS = KEY_TILE / LANES;

// Row j of `tile` goes to lane j of out[size][KEY_VECTORS]. Rows are read in whole vectors.
GS_FN void transpose_keys(const float* tile, int64_t size, int64_t keys, vf* out) {
    for (int64_t v = 0; v * LANES < keys; v++)
        for (int64_t k = 0; k < size; k += LANES) {
            vf square[LANES];
            GS_UNROLL(16)
            for (int lane = 0; lane < LANES; lane++) square[lane] = load(tile + (v * LANES + lane) * size + k);
            transpose(square);
            GS_UNROLL(16)
            for (int i = 0; i < LANES; i++) out[(k + i) * KEY_VECTORS + v] = square[i];
        }
}

// The queries from `first` on.
void attend_few(const Queries& own, int64_t first) {
    const Attention& a = own.a;
    const int64_t count = a.tokens * own.group - first, width = pieces(a.value_size, LANES);
    const int64_t widest = pieces(a.key_size > a.value_size ? a.key_size : a.value_size, LANES) * LANES;
    const int64_t vectors = count * (width + widest / LANES) + 2 * widest * KEY_VECTORS + 1;
    vf* mixed = (vf*)scratch(Scratch::task, vectors * sizeof(vf));
    vf* columns = mixed + count * width;
    float *queries = (float*)(columns + widest * KEY_VECTORS), *tile = queries + count * widest;
    // Lanes past the last key or column are dropped, but would be slow if they were subnormal.
    __builtin_memset(mixed, 0, vectors * sizeof(vf));

    float top[FEW_QUERIES], total[FEW_QUERIES];
    for (int64_t i = 0; i < count; i++) {
        const float* q = a.queries + own.row(first + i) * a.key_size;
        for (int64_t k = 0; k < a.key_size; k++) queries[i * widest + k] = q[k] * a.scale;
        const vf sink = splat(a.sinks ? a.sinks[own.head(first + i)] : HIDDEN), highest = vmax(sink, splat(-INFINITE));
        top[i] = highest[0], total[i] = exp_negative(sink - highest)[0];
    }
    vi lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    auto fetch = [&](Bytes cache, int64_t size, int64_t key, int64_t keys) {
        const int64_t bytes = row_bytes(a.cache_type, size);
        for (int64_t at = 0; at < keys * bytes; at += 64) __builtin_prefetch(cache + own.cell(key) * bytes + at);
    };

    for (int64_t key = own.first_key(first), end = own.end(first + count - 1); key < end; key += KEY_TILE) {
        const int64_t keys = least(KEY_TILE, end - key);
        if (a.mask && own.all_masked(first, count, key, keys)) continue;
        vf score[FEW_QUERIES][KEY_VECTORS], fade[FEW_QUERIES];
        own.decode(a.keys, a.key_size, key, keys, tile);
        fetch(a.values, a.value_size, key, keys);
        transpose_keys(tile, a.key_size, keys, columns);
        fetch(a.keys, a.key_size, key + keys, least(KEY_TILE, end - key - keys));
        for (int64_t i = 0; i < count; i++) {
            vf sum[1][KEY_VECTORS] = {}, highest = splat(top[i]), *s = score[i];
            accumulate(columns, a.key_size, [&](int, int64_t k) { return queries[i * widest + k]; }, sum);
            GS_UNROLL(12)
            for (int v = 0; v < KEY_VECTORS; v++) s[v] = sum[0][v];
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
            float peak = highest[0];
            for (int lane = 1; lane < LANES; lane++) peak = peak > highest[lane] ? peak : highest[lane];
            fade[i] = exp_negative(splat(top[i] - peak));
            top[i] = peak;
            GS_UNROLL(1)
            for (int v = 0; v * LANES < keys; v++) s[v] = exp_negative(s[v] - peak);
            float running = total[i] * fade[i][0];
            for (int64_t j = 0; j < keys; j++) running += ((float*)s)[j];
            total[i] = running;
        }
        own.decode(a.values, a.value_size, key, keys, tile);
        for (int64_t i = 0; i < count; i++)
            in_tiles<LANES == 16 ? 4 : 8>(width, [&](auto size, int64_t v) {
                constexpr int R = decltype(size)::value;
                vf sum[1][R], *kept = mixed + i * width + v;
                GS_UNROLL(8)
                for (int r = 0; r < R; r++) sum[0][r] = kept[r] * fade[i];
                auto value = [&](int64_t j, int r) { return load(tile + j * a.value_size + (v + r) * LANES); };
                accumulate_each(value, keys, [&](int, int64_t j) { return ((float*)score[i])[j]; }, sum);
                GS_UNROLL(8)
                for (int r = 0; r < R; r++) kept[r] = sum[0][r];
            });
    }

    for (int64_t i = 0; i < count; i++)
        for (int64_t v = 0; v < width; v++)
            store(a.output + own.row(first + i) * a.value_size + v * LANES, mixed[i * width + v] / (total[i] == 0 ? 1 : total[i]), a.value_size - v * LANES);
}
