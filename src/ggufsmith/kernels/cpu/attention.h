// Attention with an online softmax. Each lane holds one query, and the query heads that share a
// KV head sit side by side, so keys and values are decoded once for all of them. Key tiles start at
// fixed positions, and a masked key adds exactly nothing: a query's result depends on no other.

constexpr int KEY_TILE = 48;
constexpr float HIDDEN = -2 * INFINITE;

// Queries first .. first + R * LANES of one sequence and KV head, counted by token and then head.
template <int R>
void attend(const Attention& a, int64_t sequence, int64_t kv_head, int64_t first) {
    const int64_t group = a.heads / a.kv_heads, count = least(R * LANES, a.tokens * group - first);
    const int64_t widest = a.key_size > a.value_size ? a.key_size : a.value_size;
    vf* queries = (vf*)scratch(Scratch::task, (a.key_size + a.value_size) * R * sizeof(vf) + 4 * KEY_TILE * widest);
    vf* mixed = queries + a.key_size * R;
    float* tile = (float*)(mixed + a.value_size * R);
    auto row_of = [&](int64_t i) { return (sequence * a.tokens + i / group) * a.heads + kv_head * group + i % group; };
    auto decode_tile = [&](Bytes cache, int64_t size, int64_t key, int64_t keys) {
        const int64_t cell = (sequence * a.kv_heads + kv_head) * a.capacity + key;
        decode_span(a.cache_type, cache + cell * row_bytes(a.cache_type, size), 0, keys * size, nullptr, tile);
    };

    vi position[R];
    vf top[R], total[R], slope[R], sink[R];
    const float* mask[R * LANES];
    for (int i = 0; i < R * LANES; i++) {
        const int64_t query = first + least(i, count - 1);
        const float* q = a.queries + row_of(query) * a.key_size;
        position[i / LANES][i % LANES] = a.start + query / group;
        slope[i / LANES][i % LANES] = a.slopes ? a.slopes[kv_head * group + query % group] : 0;
        sink[i / LANES][i % LANES] = a.sinks ? a.sinks[kv_head * group + query % group] : HIDDEN;
        if (a.mask) mask[i] = a.mask + (sequence % a.masks * a.tokens + query / group) * (a.start + a.tokens);
        for (int64_t k = 0; k < a.key_size; k++) ((float*)queries)[k * R * LANES + i] = q[k] * a.scale;
    }
    for (int r = 0; r < R; r++) top[r] = vmax(sink[r], splat(-INFINITE)), total[r] = exp_negative(sink[r] - top[r]);
    for (int64_t k = 0; k < a.value_size * R; k++) mixed[k] = vf{};

    const int window = a.window ? a.window : 1 << 30, ahead = a.causal ? 1 : window;
    const int64_t oldest = a.start + first / group - window + 1;
    const int64_t end = least(a.start + a.tokens, a.start + (first + count - 1) / group + ahead);
    auto all_masked = [&](int64_t key, int64_t keys) {
        for (int64_t i = 0; i < count; i++)
            for (int64_t j = key; j < key + keys; j++)
                if (mask[i][j] > HIDDEN) return false;
        return true;
    };
    for (int64_t key = oldest > 0 ? oldest / KEY_TILE * KEY_TILE : 0; key < end; key += KEY_TILE) {
        const int64_t keys = least(KEY_TILE, end - key);
        if (a.mask && all_masked(key, keys)) continue;
        vf score[KEY_TILE][R], fade[R];
        decode_tile(a.keys, a.key_size, key, keys);
        in_tiles<FLOAT_TILE>(keys, [&](auto size, int64_t j) {
            constexpr int T = decltype(size)::value;
            vf sum[T][R] = {};
            accumulate(queries, a.key_size, [&](int t, int64_t k) { return tile[(j + t) * a.key_size + k]; }, sum);
            GS_UNROLL(12)
            for (int t = 0; t < T; t++)
                for (int r = 0; r < R; r++) score[j + t][r] = sum[t][r];
        });
        for (int r = 0; r < R; r++) {
            vf highest = top[r];
            for (int64_t j = 0; j < keys; j++) {
                const vi distance = position[r] - int(key + j);
                vf s = score[j][r];
                if (a.softcap) s = hyperbolic_tangent(s / a.softcap) * a.softcap;
                if (a.slopes) s -= slope[r] * magnitude(to_float(distance));
                for (int lane = 0; a.mask && lane < LANES; lane++) s[lane] += mask[r * LANES + lane][key + j];
                s = distance < window ? s : splat(HIDDEN);
                score[j][r] = distance > -ahead ? s : splat(HIDDEN);
                highest = vmax(highest, score[j][r]);
            }
            fade[r] = exp_negative(top[r] - highest);
            top[r] = highest;
            total[r] *= fade[r];
            for (int64_t j = 0; j < keys; j++) total[r] += score[j][r] = exp_negative(score[j][r] - highest);
        }
        decode_tile(a.values, a.value_size, key, keys);
        in_tiles<FLOAT_TILE>(a.value_size, [&](auto size, int64_t k) {
            constexpr int T = decltype(size)::value;
            vf sum[T][R];
            GS_UNROLL(12)
            for (int t = 0; t < T; t++)
                for (int r = 0; r < R; r++) sum[t][r] = mixed[(k + t) * R + r] * fade[r];
            accumulate(score[0], keys, [&](int t, int64_t j) { return tile[j * a.value_size + k + t]; }, sum);
            GS_UNROLL(12)
            for (int t = 0; t < T; t++)
                for (int r = 0; r < R; r++) mixed[(k + t) * R + r] = sum[t][r];
        });
    }

    for (int r = 0; r < R; r++) total[r] = total[r] == 0.0f ? splat(1) : total[r];  // a query that sees no key
    for (int64_t k = 0; k < a.value_size * R; k++) mixed[k] /= total[k % R];
    for (int64_t i = 0; i < count; i++) {
        float* out = a.output + row_of(first + i) * a.value_size;
        for (int64_t k = 0; k < a.value_size; k++) out[k] = ((float*)mixed)[k * R * LANES + i];
    }
}

void attention(Pool& pool, const Attention& a) {
    const int64_t queries = a.tokens * (a.heads / a.kv_heads), blocks = pieces(queries, 2 * LANES);
    parallel(pool, a.sequences * a.kv_heads * blocks, [&](int64_t task) {
        const int64_t head = task / blocks, first = task % blocks * 2 * LANES;
        (queries - first > LANES ? attend<2> : attend<1>)(a, head / a.kv_heads, head % a.kv_heads, first);
    });
}
