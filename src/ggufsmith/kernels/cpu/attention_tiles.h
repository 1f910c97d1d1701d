// Attention with an online softmax. Each lane holds one query, and the query heads that share a
// KV head sit side by side, so keys and values are decoded once for all of them. Key tiles start at
// fixed positions, and a masked key adds exactly nothing: a query's result depends on no other.

constexpr int KEY_TILE = 48;
constexpr float HIDDEN = -2 * INFINITE;

// The queries of one sequence and KV head, counted by token and then head.
struct Queries {
    const Attention& a;
    int64_t sequence, kv_head;
    int64_t group = a.heads / a.kv_heads, slot = a.slots_and_starts ? a.slots_and_starts[2 * sequence] : sequence;
    int64_t start = a.slots_and_starts ? a.slots_and_starts[2 * sequence + 1] : a.start;
    int window = a.window ? a.window : 1 << 30, ahead = a.causal ? 1 : window;

    GS_FN int64_t head(int64_t i) const { return kv_head * group + i % group; }
    GS_FN int64_t position(int64_t i) const { return start + i / group; }
    GS_FN int64_t row(int64_t i) const { return (sequence * a.tokens + i / group) * a.heads + head(i); }
    GS_FN int64_t cell(int64_t key) const { return (slot * a.kv_heads + kv_head) * a.capacity + key; }
    GS_FN const float* mask(int64_t i) const { return a.mask + (sequence % a.masks * a.tokens + i / group) * (start + a.tokens); }

    // Where the first tile starts that query i can see, and where its keys end.
    GS_FN int64_t first_key(int64_t i) const { return position(i) < window ? 0 : (position(i) - window + 1) / KEY_TILE * KEY_TILE; }
    GS_FN int64_t end(int64_t i) const { return least(start + a.tokens, position(i) + ahead); }

    bool all_masked(int64_t first, int64_t count, int64_t key, int64_t keys) const {
        for (int64_t i = first; i < first + count; i++)
            for (const float *at = mask(i) + key, *stop = at + keys; at < stop; at++)
                if (*at > HIDDEN) return false;
        return true;
    }

    GS_FN void decode(Bytes cache, int64_t size, int64_t key, int64_t keys, float* out) const {
        decode_span(a.cache_type, cache + cell(key) * row_bytes(a.cache_type, size), 0, keys * size, nullptr, out);
    }

    GS_FN vf biased(vf score, vi distance, vf slope) const {
        if (a.softcap) score = hyperbolic_tangent(score / a.softcap) * a.softcap;
        return a.slopes ? score - slope * magnitude(to_float(distance)) : score;
    }

    GS_FN vf within_reach(vf score, vi distance) const {
        score = distance < window ? score : splat(HIDDEN);
        return distance > -ahead ? score : splat(HIDDEN);
    }
};

// Queries first .. first + R * LANES.
template <int R>
void attend(const Queries& own, int64_t first) {
    const Attention& a = own.a;
    const int64_t count = least(R * LANES, a.tokens * own.group - first);
    const int64_t widest = a.key_size > a.value_size ? a.key_size : a.value_size;
    vf* queries = (vf*)scratch(Scratch::task, (a.key_size + a.value_size) * R * sizeof(vf) + 4 * KEY_TILE * widest);
    static_assert(R * LANES <= KEY_TILE, "the tile also holds the queries and results while they are transposed");
    vf* mixed = queries + a.key_size * R;
    float* tile = (float*)(mixed + a.value_size * R);

    vi position[R];
    vf top[R], total[R], slope[R], sink[R];
    const float* mask[R * LANES];
    for (int i = 0; i < R * LANES; i++) {
        const int64_t query = first + least(i, count - 1);
        const float* q = a.queries + own.row(query) * a.key_size;
        position[i / LANES][i % LANES] = own.position(query);
        slope[i / LANES][i % LANES] = a.slopes ? a.slopes[own.head(query)] : 0;
        sink[i / LANES][i % LANES] = a.sinks ? a.sinks[own.head(query)] : HIDDEN;
        if (a.mask) mask[i] = own.mask(query);
        __builtin_memcpy(tile + i * a.key_size, q, 4 * a.key_size);
    }
    copy_matrix(tile, 1, a.key_size, a.key_size, R * LANES, (float*)queries, R * LANES);
    for (int64_t k = 0; k < a.key_size * R; k++) queries[k] *= a.scale;
    for (int r = 0; r < R; r++) top[r] = vmax(sink[r], splat(-INFINITE)), total[r] = exp_negative(sink[r] - top[r]);
    for (int64_t k = 0; k < a.value_size * R; k++) mixed[k] = vf{};

    for (int64_t key = own.first_key(first), end = own.end(first + count - 1); key < end; key += KEY_TILE) {
        const int64_t keys = least(KEY_TILE, end - key);
        if (a.mask && own.all_masked(first, count, key, keys)) continue;
        vf score[KEY_TILE][R], fade[R];
        own.decode(a.keys, a.key_size, key, keys, tile);
        in_tiles<FLOAT_TILE>(keys, [&](auto size, int64_t j) {
            constexpr int T = decltype(size)::value;
            vf sum[T][R] = {};
            accumulate(queries, a.key_size, [&](int t, int64_t k) { return tile[(j + t) * a.key_size + k]; }, sum);
            GS_UNROLL(12)
            for (int t = 0; t < T; t++)
                for (int r = 0; r < R; r++) score[j + t][r] = sum[t][r];
        });
        const bool sees_all = own.position(first) - (key + keys - 1) > -own.ahead && own.position(first + count - 1) - key < own.window;
        const bool are_final = sees_all && !a.softcap && !a.slopes && !a.mask;
        for (int r = 0; r < R; r++) {
            for (int64_t j = 0; !are_final && j < keys; j++) {
                const vi distance = position[r] - int(key + j);
                vf s = own.biased(score[j][r], distance, slope[r]);
                for (int lane = 0; a.mask && lane < LANES; lane++) s[lane] += mask[r * LANES + lane][key + j];
                score[j][r] = own.within_reach(s, distance);
            }
            vf highest = top[r];
            for (int64_t j = 0; j < keys; j++) highest = vmax(highest, score[j][r]);
            fade[r] = exp_negative(top[r] - highest);
            top[r] = highest;
            vf running = total[r] * fade[r];
            for (int64_t j = 0; j < keys; j++) {
                score[j][r] = exp_negative(score[j][r] - highest);
                running += score[j][r];
            }
            total[r] = running;
        }
        own.decode(a.values, a.value_size, key, keys, tile);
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
    copy_matrix((float*)mixed, 1, R * LANES, R * LANES, a.value_size, tile, a.value_size);
    for (int64_t i = 0; i < count; i++) __builtin_memcpy(a.output + own.row(first + i) * a.value_size, tile + i * a.value_size, 4 * a.value_size);
}
