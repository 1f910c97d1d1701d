// The fast Walsh-Hadamard transform. It only adds, from the nearest pairs to the widest, so its bits are the same everywhere.

// The butterflies between a vector's lanes that lie B apart, and then all wider ones.
template <int B = 1>
GS_FN vf lane_butterflies(vf x) {
    x = swap_lanes<B>(x, AllLanes()) + ((lane_numbers(AllLanes()) & B) != 0 ? -x : x);
    if constexpr (2 * B < LANES) return lane_butterflies<2 * B>(x);
    return x;
}

void hadamard_rows(Pool& pool, const float* x, const float* scales, int64_t block, int64_t rows, int64_t columns, float* out) {
    for_each_row(pool, rows, columns, [=](int64_t row) {
        const float* in = x + row * columns;
        float* y = out + row * columns;
        const bool fills_lanes = block >= LANES;
        for (int64_t i = 0; i < columns; i += LANES) {
            const vf scaled = load(in + i, columns - i) * load(scales + i, columns - i);
            store(y + i, fills_lanes ? lane_butterflies(scaled) : scaled, columns - i);
        }
        for (int64_t apart = fills_lanes ? LANES : 1; apart < block; apart *= 2)
            for (int64_t start = 0; start < columns; start += 2 * apart)
                for (int64_t i = start; i < start + apart; i += LANES) {
                    const vf first = load(y + i, apart);
                    const vf second = load(y + i + apart, apart);
                    store(y + i, first + second, apart);
                    store(y + i + apart, first - second, apart);
                }
    });
}
