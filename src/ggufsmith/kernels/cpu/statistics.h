// Reductions over a matrix. Each sum has a fixed order, so its bits depend on no vector width or thread count.

// The largest magnitude of contiguous floats, as its bits. Infinity and NaN are above every finite value.
template <class Bits>
Bits amax_bits(Bytes data, int64_t count) {
    constexpr Bits all_but_sign = Bits(~0ull >> (65 - 8 * sizeof(Bits)));
    Bits top = 0;
    for (int64_t i = 0; i < count; i++) {
        Bits bits;
        __builtin_memcpy(&bits, data + i * sizeof bits, sizeof bits);
        bits &= all_but_sign;
        top = bits > top ? bits : top;
    }
    return top;
}

// The same for `count` weights of any type, as the bits of a float32.
int amax_of_span(const Matrix& m, Bytes data, int64_t count) {
    if (m.type == F32) return amax_bits<int>(data, count);
    if (m.type == BF16) return amax_bits<short>(data, count) << 16;
    if (m.type == F16) return as_int(splat(half_to_float(amax_bits<short>(data, count))))[0];
    int top = 0;
    for (int64_t first = 0; first < count; first += SPAN) {
        const int64_t length = least(SPAN, count - first);
        float values[SPAN];
        decode_span(m.type, data, first, length, m.tables.codebook, values);
        const int bits = amax_bits<int>((Bytes)values, length);
        top = bits > top ? bits : top;
    }
    return top;
}

float amax(Pool& pool, const Matrix& m) {
    constexpr int64_t TASK_WEIGHTS = 1 << 17;  // a whole number of any type's blocks
    const int64_t weights = m.rows * m.columns;
    const int64_t tasks = cdiv(weights, TASK_WEIGHTS);
    int* tops = (int*)scratch(Scratch::call, 4 * tasks);
    parallel(pool, tasks, [&](int64_t task) {
        const int64_t first = task * TASK_WEIGHTS;
        tops[task] = amax_of_span(m, m.data + row_bytes(m.type, first), least(TASK_WEIGHTS, weights - first));
    });
    return as_float(splat_int(amax_bits<int>((Bytes)tops, tasks)))[0];
}

// As `load`, with `filler` past `count` elements.
GS_FN vf load_padded(const float* x, int64_t count, float filler) {
    if (count >= LANES) return load(x);
    vf padded = splat(filler);
    __builtin_memcpy(&padded, x, 4 * count);
    return padded;
}

GS_FN float largest(const float* x, int64_t count) {
    vf tops = splat(x[0]);
    for (int64_t i = 0; i < count; i += LANES) tops = vmax(tops, load_padded(x + i, count - i, x[0]));
    float top = tops[0];
    for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    return top + 0.0f;  // which zero is found depends on the vector width
}

// The index of the first element that equals `value`, or 0 if none does.
GS_FN int64_t index_of(float value, const float* x, int64_t count) {
    vi start = splat_int(count);  // in each lane, of the first vector that has the value there
    for (int64_t i = (count - 1) / LANES * LANES; i >= 0; i -= LANES)
        start = load_padded(x + i, count - i, x[0]) == value ? splat_int(i) : start;
    int64_t first = count;
    for (int lane = 0; lane < LANES; lane++) first = least(first, int64_t(start[lane]) + lane);
    return first < count ? first : 0;
}

void softmax_statistics(Pool& pool, const float* logits, const float* others, int64_t rows, int64_t columns, float* out) {
    constexpr int64_t RUN = 1024;  // terms that are summed in float32, in sixteen running sums
    for_each_row(pool, rows, columns, [=](int64_t row) {
        const float* x = logits + row * columns;
        const float top = largest(x, columns);
        double sum = 0;
        double weighted_sum = 0;
        for (int64_t first = 0; first < columns; first += RUN) {
            vf sums[16 / LANES] = {};
            vf weighted_sums[16 / LANES] = {};
            for (int64_t i = first; i < least(first + RUN, columns); i += 16)
                for (int v = 0; v < 16 / LANES && i + v * LANES < columns; v++) {
                    const int64_t at = i + v * LANES;
                    const vf e = exp_negative(load_padded(x + at, columns - at, -__builtin_inff()) - top);
                    sums[v] += e;
                    if (others) weighted_sums[v] += e * (load(x + at, columns - at) - load(others + row * columns + at, columns - at));
                }
            for (int i = 0; i < 16; i++) {
                sum += sums[i / LANES][i % LANES];
                weighted_sum += weighted_sums[i / LANES][i % LANES];
            }
        }
        const bool is_finite = amax_bits<int>((Bytes)x, columns) < 0x7f800000;
        out[4 * row] = top;
        out[4 * row + 1] = index_of(top, x, columns);
        out[4 * row + 2] = is_finite ? float(sum) : __builtin_nanf("");
        out[4 * row + 3] = weighted_sum;
    });
}

// A task takes some of the columns, and adds their squares in the order of the rows.
void add_squares(Pool& pool, const float* x, const int64_t* token, int64_t rows, int64_t columns, float* sums) {
    constexpr int64_t WIDEST = 2048;
    const int64_t tasks = least(thread_count(pool), cdiv(rows * columns + 1, 32768));
    const int64_t width = least(WIDEST, 16 * cdiv(columns + 1, 16 * tasks));
    parallel(pool, cdiv(columns, width), [=](int64_t task) {
        const int64_t first = task * width;
        const int64_t count = least(width, columns - first);
        float own[WIDEST];  // two threads would contend for a cache line of `sums`
        __builtin_memcpy(own, sums + first, 4 * count);
        for (int64_t row = 0; row < rows; row++) {
            const float* in = x + (token ? token[row] : row) * columns + first;
            for (int64_t i = 0; i < count; i++) own[i] += in[i] * in[i];
        }
        __builtin_memcpy(sums + first, own, 4 * count);
    });
}
