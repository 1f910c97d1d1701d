// The small operations between matmuls. They live here, and not in torch, so that their bits are
// the same on every machine.

template <class Body>
void for_each_row(Pool& pool, int64_t rows, int64_t columns, const Body& body) {
    const int64_t span = cdiv(16384, columns + 1);
    parallel(pool, cdiv(rows, span), [&](int64_t task) {
        const Body own = body;  // no store can change this copy, so what it has captured stays in registers
        for (int64_t row = task * span; row < least(rows, (task + 1) * span); row++) own(row);
    });
}

// Sixteen running sums, whatever the vector width.
template <class Term>
GS_FN float ordered_sum(const float* x, int64_t count, const Term& term) {
    vf sums[16 / LANES] = {};
    for (int64_t i = 0; i < count; i += 16)
        for (int v = 0; v < 16 / LANES && i + v * LANES < count; v++)
            sums[v] += term(load(x + i + v * LANES, count - i - v * LANES));
    float total = 0;
    for (int i = 0; i < 16; i++) total += sums[i / LANES][i % LANES];
    return total;
}

void rms_norm(Pool& pool, const float* x, const float* weight, float epsilon, int64_t rows, int64_t columns, float* out) {
    for_each_row(pool, rows, columns, [=](int64_t row) {
        const float* in = x + row * columns;
        const float power = ordered_sum(in, columns, [](vf v) { return v * v; }) / columns;
        const float inverse = 1 / __builtin_sqrtf(power + epsilon);
        for (int64_t i = 0; i < columns; i++) out[row * columns + i] = in[i] * inverse * weight[i];
    });
}

void center(Pool& pool, const float* x, int64_t rows, int64_t columns, float* out) {
    for_each_row(pool, rows, columns, [=](int64_t row) {
        const float mean = ordered_sum(x + row * columns, columns, [](vf v) { return v; }) / columns;
        for (int64_t i = row * columns; i < (row + 1) * columns; i++) out[i] = x[i] - mean;
    });
}

void activate(Pool& pool, int activation, const float* x, int64_t rows, int64_t columns, float* out) {
    for_each_row(pool, rows, columns, [=](int64_t row) {
        for (int64_t i = row * columns, end = i + columns; i < end; i += LANES) store(out + i, activated(activation, load(x + i, end - i)), end - i);
    });
}

// Rotates adjacent pairs. A row is one token's heads, and `cos_sin` is [tokens, size / 2, cos and sin].
void rope(Pool& pool, const float* x, const float* cos_sin, int64_t rows, int64_t tokens, int64_t heads, int64_t size, float* out) {
    for_each_row(pool, rows, heads * size, [=](int64_t row) {
        const float* rotation = cos_sin + row % tokens * size;
        for (int64_t at = row * heads * size; at < (row + 1) * heads * size; at += size)
            for (int64_t i = 0; i < size; i += LANES) {
                // Written on vectors: a compiler fuses the scalar form into a complex multiply-add.
                const vi is_odd = (lane_numbers(AllLanes()) & 1) != 0;
                const vf v = load(x + at + i, size - i);
                const vf both = load(rotation + i, size - i);
                const vf cos = is_odd ? swap_lanes<1>(both, AllLanes()) : both;
                const vf sin = is_odd ? both : swap_lanes<1>(both, AllLanes());
                const vf swapped = swap_lanes<1>(is_odd ? -v : v, AllLanes());
                store(out + at + i, fma(v, cos, swapped * sin), size - i);
            }
    });
}

void swiglu(Pool& pool, const float* gate, const float* up, int64_t rows, int64_t columns, float* out) {
    for_each_row(pool, rows, columns, [=](int64_t row) {
        for (int64_t i = row * columns, end = i + columns; i < end; i += LANES) {
            vf g = load(gate + i, end - i), e = exp_negative(-magnitude(g));
            store(out + i, (g < 0.0f ? g * e : g) / (1.0f + e) * load(up + i, end - i), end - i);
        }
    });
}

void softmax(Pool& pool, const float* x, int64_t rows, int64_t columns, float* out) {
    for_each_row(pool, rows, columns, [=](int64_t row) {
        const float* in = x + row * columns;
        float *p = out + row * columns, top = in[0];
        for (int64_t i = 1; i < columns; i++) top = in[i] > top ? in[i] : top;
        for (int64_t i = 0; i < columns; i += LANES) store(p + i, exp_negative(load(in + i, columns - i) - top), columns - i);
        const float inverse = 1 / ordered_sum(p, columns, [](vf v) { return v; });
        for (int64_t i = 0; i < columns; i++) p[i] *= inverse;
    });
}

// out[row] is the sum over k of weights[row, k] * x[indices[row, k]].
void mix(Pool& pool, const float* x, const int64_t* indices, const float* weights, int64_t rows, int64_t count, int64_t columns, float* out) {
    for_each_row(pool, rows, count * columns, [=](int64_t row) {
        // The indexed rows lie far apart, and main memory is quicker if all are read side by side.
        const int64_t first = row * count, next = least(row + 1, rows - 1) * count;
        for (int64_t i = 0; i < columns; i += LANES) {
            vf sum = {};
            for (int64_t k = 0; k < count; k++) {
                __builtin_prefetch(x + indices[next + k] * columns + i, 0, 2);
                sum += weights[first + k] * load(x + indices[first + k] * columns + i, columns - i);
            }
            store(out + row * columns + i, sum, columns - i);
        }
    });
}
