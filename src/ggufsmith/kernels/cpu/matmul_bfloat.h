// Matmul by BF16 weights. If activations are rounded, a large matrix meets them in BF16, as in llama.cpp.

// Weights. A smaller matrix takes too little time to be worth an error.
constexpr int64_t LARGE_BFLOAT_MATRIX = 1 << 18;

// A packed strip starts with this. Then come its columns, in pairs: [pair][STRIP].
struct alignas(64) BfloatHead {
    bool has_tiny;  // a weight is not zero, and below LEAST_BFLOAT
};

GS_FN int64_t bfloat_strip_bytes(int64_t columns) { return sizeof(BfloatHead) + cdiv(columns, 2) * sizeof(vf[STRIP]); }

void pack_bfloats(const Matrix& m, int64_t row, BfloatHead* head) {
    vf* out = (vf*)(head + 1);
    vi is_tiny = {};
    for (int r = 0; r < STRIP; r++)
        for (int64_t k = 0; k < m.columns; k += 2 * LANES) {
            const int64_t count = least(2 * LANES, m.columns - k);
            vf square[LANES];
            for (int lane = 0; lane < LANES; lane++) {
                Bytes from = row_at(m, row + r * LANES + lane) + 2 * k;
                vu bits = {};
                if (count == 2 * LANES) bits = load<vu>(from);
                else __builtin_memcpy(&bits, from, 2 * count);
                const vs size = (vs)(bits & 0x7fff7fff);
                is_tiny |= (vi)((size > 0) & (size < short(as_int(splat(LEAST_BFLOAT))[0] >> 16)));
                square[lane] = (vf)(bits << 16 | bits >> 16);
            }
            transpose(square);
            for (int i = 0; 2 * i < count; i++) out[(k / 2 + i) * STRIP + r] = square[i];
        }
    *head = {};
    for (int lane = 0; lane < LANES; lane++) head->has_tiny |= is_tiny[lane] != 0;
}

// For activations that are floats, whose rows end in a zero if they have an odd length.
GS_APART void multiply_bfloats(const Strip& strip, const vf* pairs, const float* inputs, int64_t stride) {
    constexpr int tile = LANES == 8 ? 5 : FLOAT_TILE;  // AVX2 needs registers to split the pairs
    in_float_tiles<tile>(strip, inputs, stride, [&](const float* const* input, auto& sum) GS_INLINED {
        in_registers(sum, cdiv(strip.weights.columns, 2), [=](int64_t k, auto& own) GS_INLINED {
            const vf* column = pairs + k * STRIP;
            fetch_ahead(column, sizeof(vf[STRIP]));
            add_outer_product([=](int r) { return first_of(column[r]); }, [=](int t) { return input[t][2 * k]; }, own);
            asm volatile("" : "+r"(column));  // loads the pairs again, since AVX2 has no registers left to keep them
            add_outer_product([=](int r) { return second_of(column[r]); }, [=](int t) { return input[t][2 * k + 1]; }, own);
        });
    });
}

// For activations that are pairs too.
template <MultiplyAdd Add>
void multiply_pairs(const Strip& strip, const vf* pairs, const float* inputs, int64_t stride) {
    in_float_tiles(strip, inputs, stride, [&](const float* const* input, auto& sum) {
        auto column = [=](int64_t k, int r) {
            if (sizeof sum <= sizeof(vf[4][STRIP])) fetch_ahead(pairs + k * STRIP + r, 1);
            return pairs[k * STRIP + r];
        };
        accumulate_each<Add>(column, cdiv(strip.weights.columns, 2), [=](int t, int64_t k) { return input[t][k]; }, sum);
    });
}

void matmul_bfloat(Pool& pool, const Matmul& job) {
    const int64_t columns = job.weights.columns;
    const bool rounds = job.round_input && job.weights.rows * columns >= LARGE_BFLOAT_MATRIX;
    const bool in_pairs = rounds && has_pair_products();
    const int64_t stride = spaced_stride(in_pairs ? cdiv(columns, 2) : columns + columns % 2);
    float* inputs = (float*)scratch(Scratch::call, 4 * job.input_rows * stride);
    for_each_row(pool, job.input_rows, columns, [=](int64_t row) {
        const float* from = job.input + row * columns;
        float* to = inputs + row * stride;
        if (rounds) return round_to_bfloats(from, columns, in_pairs, to);
        for (int64_t i = 0; i < columns; i += LANES) store(to + i, load(from + i, columns - i));
    });
    for_each_strip(pool, job, bfloat_strip_bytes(columns), [&](const Strip& strip) {
        const BfloatHead* head = (const BfloatHead*)strip.data();
        if (!job.packed) {
            BfloatHead* room = (BfloatHead*)scratch(Scratch::task, bfloat_strip_bytes(columns));
            pack_bfloats(strip.weights, strip.row, room);
            head = room;
        }
        const vf* pairs = (const vf*)(head + 1);
        if (!in_pairs) multiply_bfloats(strip, pairs, inputs, stride);
        else if (head->has_tiny) multiply_pairs<add_pair_by_fma>(strip, pairs, inputs, stride);
        else multiply_pairs<add_pair>(strip, pairs, inputs, stride);
    });
}
