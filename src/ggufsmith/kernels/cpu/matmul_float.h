// Matmul in float32, and the loop that every product of floats shares.

// As many tokens as leave the sums in registers.
constexpr int FLOAT_TILE = LANES == 16 ? 12 : 6;

typedef vf (*MultiplyAdd)(vf, vf, vf);

// sum[t][r] += vector(r) * scalar(t).
template <MultiplyAdd Add = fma, int T, int R, class Vector, class Scalar>
GS_FN void add_outer_product(const Vector& vector, const Scalar& scalar, vf (&sum)[T][R]) {
    vf column[R];
    GS_UNROLL(12)
    for (int r = 0; r < R; r++) column[r] = vector(r);
    GS_UNROLL(12)
    for (int t = 0; t < T; t++) {
        vf x = splat(scalar(t));
        GS_UNROLL(12)
        for (int r = 0; r < R; r++) sum[t][r] = Add(column[r], x, sum[t][r]);
    }
}

// Runs step(k, sums) for k = 0 .. depth, at least once, on a copy of the sums. No load can alias that, so it stays in registers.
template <int T, int R, class Step>
GS_FN void in_registers(vf (&sum)[T][R], int64_t depth, const Step& step) {
    vf own[T][R];
    GS_UNROLL(12)
    for (int t = 0; t < T; t++) GS_UNROLL(12) for (int r = 0; r < R; r++) own[t][r] = sum[t][r];
    if (depth < 1) __builtin_unreachable();  // with a way round the loop, GCC keeps a second copy on the stack
    GS_UNROLL(2)
    for (int64_t k = 0; k < depth; k++) step(k, own);
    GS_UNROLL(12)
    for (int t = 0; t < T; t++) GS_UNROLL(12) for (int r = 0; r < R; r++) sum[t][r] = own[t][r];
}

// sum[t][r] += vector(k, r) * scalar(t, k) for k = 0 .. depth.
template <MultiplyAdd Add = fma, int T, int R, class Vector, class Scalar>
GS_FN void accumulate_each(const Vector& vector, int64_t depth, const Scalar& scalar, vf (&sum)[T][R]) {
    in_registers(sum, depth, [&](int64_t k, auto& own) GS_INLINED {
        add_outer_product<Add>([&](int r) { return vector(k, r); }, [&](int t) { return scalar(t, k); }, own);
    });
}

template <MultiplyAdd Add = fma, int T, int R, class Scalar>
GS_FN void accumulate(const vf* panel, int64_t depth, const Scalar& scalar, vf (&sum)[T][R]) {
    accumulate_each<Add>([=](int64_t k, int r) { return panel[k * R + r]; }, depth, scalar, sum);
}

// A stride for rows of that many floats: an odd number of cache lines, so that a tile's rows are in different sets.
GS_FN constexpr int64_t spaced_stride(int64_t columns) { return 16 * ((columns + 15) / 16 | 1); }

// Writes a strip's results. add(input, sum) adds the products of a tile's rows of inputs to its sums.
template <int Tile = FLOAT_TILE, class Add>
GS_FN void in_float_tiles(const Strip& strip, const float* inputs, int64_t stride, const Add& add) {
    in_tiles<Tile>(strip.count, [&](auto tile, int64_t i) {
        constexpr int T = decltype(tile)::value;
        const float* input[T];
        for (int t = 0; t < T; t++) input[t] = inputs + strip.token(i + t) * stride;
        vf sum[T][STRIP] = {};
        if (!strip.job.packed) strip.prefetch(i, T, strip.count);
        add(input, sum);
        GS_UNROLL(12)
        for (int t = 0; t < T; t++) strip.write(i + t, sum[t]);
    });
}

// A packed strip of floats has one column after another.
template <class Vector>
void pack_floats(const Matrix& m, int64_t row, Vector* out) {
    constexpr int bytes = sizeof(Vector) / LANES;
    for (int r = 0; r < STRIP; r++)
        for (int64_t k = 0; k < m.columns; k += LANES) {
            const int64_t count = least(LANES, m.columns - k);
            vf square[LANES];
            for (int lane = 0; lane < LANES; lane++) {
                Bytes from = row_at(m, row + r * LANES + lane) + k * bytes;
                Vector bits = {};
                if (count == LANES) __builtin_memcpy(&bits, from, sizeof bits);
                else __builtin_memcpy(&bits, from, count * bytes);
                square[lane] = (vf) __builtin_convertvector(bits, vu);
            }
            transpose(square);
            for (int i = 0; i < count; i++) out[(k + i) * STRIP + r] = __builtin_convertvector((vu)square[i], Vector);
        }
}

// The same in float32, for any type. `out` has room for a whole number of vectors of columns.
void decode_strip(const Matrix& m, int64_t row, vf* out) {
    for (int r = 0; r < STRIP; r++)
        for (int64_t first = 0; first < m.columns; first += SPAN)
            decode_lanes(m, row + r * LANES, first, least(SPAN, m.columns - first), out + first * STRIP + r, STRIP);
}

// F16 is packed as it is, and any other type as float32.
GS_FN int64_t float_strip_bytes(int type, int64_t columns) { return HEIGHT * row_bytes(type == F16 ? F16 : F32, columns); }

template <int Type>
void multiply_floats(const Strip& strip, Bytes panel, const float* inputs, int64_t stride) {
    auto column = [=](int64_t k, int r) {
        if constexpr (Type == F32) return ((const vf*)panel)[k * STRIP + r];
        else {
            const vh* at = (const vh*)panel + k * STRIP + r;
            if (r == 0) fetch_ahead(at, 1);
            return halves_to_floats(*at);
        }
    };
    in_float_tiles(strip, inputs, stride, [&](const float* const* input, auto& sum) {
        accumulate_each(column, strip.weights.columns, [=](int t, int64_t k) { return input[t][k]; }, sum);
    });
}

void matmul_float(Pool& pool, const Matmul& job) {
    const int64_t columns = job.weights.columns, type = job.weights.type;
    const float* inputs = job.input;
    int64_t stride = columns;
    if (columns % 512 == 0 && job.input_rows > 4) {  // a tile's rows would evict each other from one set of the cache
        stride = spaced_stride(columns);
        float* spaced = (float*)scratch(Scratch::call, 4 * job.input_rows * stride);
        for_each_row(pool, job.input_rows, columns, [&](int64_t row) { __builtin_memcpy(spaced + row * stride, inputs + row * columns, 4 * columns); });
        inputs = spaced;
    }
    for_each_strip(pool, job, float_strip_bytes(type, columns), [&](const Strip& strip) {
        if (job.packed)
            return (type == F16 ? multiply_floats<F16> : multiply_floats<F32>)(strip, strip.data(), inputs, stride);
        vf* panel = (vf*)scratch(Scratch::task, (columns + LANES) * STRIP * sizeof(vf));
        decode_strip(strip.weights, strip.row, panel);
        multiply_floats<F32>(strip, (Bytes)panel, inputs, stride);
    });
}
