// Attention over a cache, and the filling of its cells.

void store_cells(Pool& pool, const Attention& a, const float* x, int64_t size, unsigned char* cache) {
    const int64_t bytes = row_bytes(a.cache_type, size);
    for_each_row(pool, a.sequences * a.tokens, a.kv_heads * size, [&](int64_t row) {
        for (int64_t head = 0; head < a.kv_heads; head++) {
            const Queries own{a, row / a.tokens, head};
            cache_blocks(a.cache_type, x + (row * a.kv_heads + head) * size, size, cache + own.cell(own.start + row % a.tokens) * bytes);
        }
    });
}

void attention(Pool& pool, const Attention& a) {
    const int64_t queries = a.tokens * (a.heads / a.kv_heads), blocks = cdiv(queries, 2 * LANES);
    const auto few = a.cache_type == F16 && a.key_size % LANES == 0 && a.value_size % LANES == 0 ? attend_few<true> : attend_few<false>;
    parallel(pool, a.sequences * a.kv_heads * blocks, [&](int64_t task) {
        const int64_t head = task / blocks, first = task % blocks * 2 * LANES, left = queries - first;
        (left > LANES ? attend<2> : left > FEW_QUERIES ? attend<1> : few)({a, head / a.kv_heads, head % a.kv_heads}, first);
    });
}
