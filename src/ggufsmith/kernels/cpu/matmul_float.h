// Matmul in float32. Each lane holds one row of weights and sums along it in order, so a result
// does not depend on the vector width, the thread count or the other tokens of the batch.

// A strip is this many vectors of weight rows.
constexpr int STRIP = 2;

template <int N> struct Constant { enum : int { value = N }; };

// Covers `count` items with calls of body(Constant<T>(), first), at T = Most while that fits.
template <int Most, class Body>
GS_FN void in_tiles(int64_t count, const Body& body, int64_t first = 0) {
    for (; first + Most <= count; first += Most) body(Constant<Most>(), first);
    if constexpr (Most > 1) in_tiles<2 * Most / 3>(count, body, first);
}

// As many tokens as leave the sums in registers.
constexpr int FLOAT_TILE = LANES == 16 ? 12 : 6;

// sum[t] += panel[k] * scalar(t, k) for k = 0 .. depth.
template <int T, int R, class Scalar>
GS_FN void accumulate(const vf* panel, int64_t depth, const Scalar& scalar, vf (&sum)[T][R]) {
    GS_UNROLL(2)
    for (int64_t k = 0; k < depth; k++, panel += R) {
        GS_UNROLL(12)
        for (int t = 0; t < T; t++) {
            vf x = splat(scalar(t, k));
            GS_UNROLL(2)
            for (int r = 0; r < R; r++) sum[t][r] = fma(panel[r], x, sum[t][r]);
        }
    }
}

// One strip of one matrix, and the run of output rows that it is applied for.
struct Strip {
    const Matmul& job;
    Matrix weights;
    int64_t row, first, count;

    GS_FN int64_t token(int64_t i) const { return job.token ? job.token[first + i] : first + i; }

    // Asks for the share of the next strip's weights that goes with these tokens, so that they have
    // left main memory by the time they are unpacked.
    GS_FN void prefetch(int64_t i, int tokens) const {
        const int64_t next = row + STRIP * LANES, bytes = least(STRIP * LANES, weights.rows - next) * weights.row_bytes;
        for (int64_t at = bytes * i / count; at < bytes * (i + tokens) / count; at += 64)
            __builtin_prefetch(weights.data + next * weights.row_bytes + at, 0, 2);
    }

    template <int T>
    GS_FN void write(int64_t i, const vf (&sum)[T][STRIP]) const {
        GS_UNROLL(12)
        for (int t = 0; t < T; t++) {
            GS_UNROLL(2)
            for (int r = 0; r < STRIP; r++) {
                const int64_t at = row + r * LANES;
                store(job.output + (first + i + t) * weights.rows + at, sum[t][r], weights.rows - at);
            }
        }
    }
};

// A task takes a few strips, so that two threads seldom write to one cache line, and each fetches
// ahead for itself.
template <class Body>
void for_each_strip(Pool& pool, const Matmul& job, const Body& body) {
    const int64_t rows = job.weights.rows, height = STRIP * LANES;
    const int64_t span = height * least(128 / height, pieces(job.matrices * rows, 6 * thread_count(pool) * height));
    const int64_t tasks = pieces(rows, span);
    parallel(pool, job.matrices * tasks, [&](int64_t task) {
        const int64_t m = task / tasks, first = task % tasks * span;
        Strip strip{job, job.weights, first, job.offsets[m], job.offsets[m + 1] - job.offsets[m]};
        strip.weights.data += m * rows * job.weights.row_bytes;
        for (; strip.count > 0 && strip.row < least(first + span, rows); strip.row += height) body(strip);
    });
}

void matmul_float(Pool& pool, const Matmul& job) {
    const int64_t columns = job.weights.columns;
    for_each_strip(pool, job, [&](const Strip& strip) {
        vf* panel = (vf*)scratch(Scratch::task, (columns + LANES) * STRIP * sizeof(vf));
        for (int r = 0; r < STRIP; r++)
            for (int64_t first = 0; first < columns; first += SPAN)
                decode_lanes(strip.weights, strip.row + r * LANES, first, least(SPAN, columns - first),
                             panel + first * STRIP + r, STRIP);
        in_tiles<FLOAT_TILE>(strip.count, [&](auto tile, int64_t i) {
            constexpr int T = decltype(tile)::value;
            const float* input[T];
            for (int t = 0; t < T; t++) input[t] = job.input + strip.token(i + t) * columns;
            vf sum[T][STRIP] = {};
            strip.prefetch(i, T);
            accumulate(panel, columns, [&](int t, int64_t k) { return input[t][k]; }, sum);
            strip.write(i, sum);
        });
    });
}
