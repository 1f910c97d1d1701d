// How a matmul is cut up. Each lane holds one row of weights and sums along it in order, so a result
// does not depend on the vector width, the thread count or the other tokens of the batch.

// A strip is this many vectors of weight rows.
constexpr int STRIP = 2, HEIGHT = STRIP * LANES;

template <int N> struct Constant { enum : int { value = N }; };

// Covers `count` items with calls of body(Constant<T>(), first), at T = Most while that fits.
template <int Most, class Body>
GS_FN void in_tiles(int64_t count, const Body& body, int64_t first = 0) {
    for (; first + Most <= count; first += Most) body(Constant<Most>(), first);
    if constexpr (Most > 1) in_tiles<2 * Most / 3>(count, body, first);
}

// Asks for the bytes that a walk through memory will reach by the time they have arrived. The nearest
// cache can wait for too few lines to keep main memory busy, so they stop in the second.
GS_FN void fetch_ahead(const void* here, int bytes) {
    GS_UNROLL(16)
    for (int at = 0; at < bytes; at += 64) __builtin_prefetch((const char*)here + 8192 + at, 0, 2);
}

// One strip of one matrix, and the run of output rows that it is applied for.
struct Strip {
    const Matmul& job;
    Matrix weights;
    int64_t bytes, row, first, count;

    GS_FN Bytes data() const { return weights.data + row / HEIGHT * bytes; }
    GS_FN int64_t token(int64_t i) const { return job.token ? job.token[first + i] : first + i; }

    // Asks for some of the `total` parts of the next strip's weights, so that they have left main
    // memory by the time they are unpacked.
    GS_FN void prefetch(int64_t part, int64_t parts, int64_t total) const {
        if (row + HEIGHT >= weights.rows) return;
        for (int64_t at = bytes * part / total, end = bytes * (part + parts) / total; at < end; at += 64)
            __builtin_prefetch(data() + bytes + at, 0, 2);
    }

    GS_FN void write(int64_t i, const vf* sum) const {
        GS_UNROLL(2)
        for (int r = 0; r < STRIP; r++) {
            const int64_t at = row + r * LANES;
            store(job.output + (first + i) * weights.rows + at, sum[r], weights.rows - at);
        }
    }
};

// A task takes a few strips, so that two threads seldom write to one cache line, and each fetches
// ahead for itself. A packed strip has `packed_bytes`.
template <class Body>
void for_each_strip(Pool& pool, const Matmul& job, int64_t packed_bytes, const Body& body) {
    const int64_t rows = job.weights.rows, bytes = job.packed ? packed_bytes : HEIGHT * job.weights.row_bytes;
    const int64_t stride = job.packed ? cdiv(rows, HEIGHT) * bytes : rows * job.weights.row_bytes;
    const int64_t outputs = job.offsets[job.matrices], tallest = outputs > 16 * job.matrices ? 128 : 512;
    const int64_t span = HEIGHT * least(tallest / HEIGHT, cdiv(least(job.matrices, outputs + 1) * rows, 6 * thread_count(pool) * HEIGHT));
    const int64_t tasks = cdiv(rows, span);
    parallel(pool, job.matrices * tasks, [&](int64_t task) {
        const int64_t m = task / tasks, first = task % tasks * span;
        Strip strip{job, job.weights, bytes, first, job.offsets[m], job.offsets[m + 1] - job.offsets[m]};
        strip.weights.data += m * stride;
        for (; strip.count > 0 && strip.row < least(first + span, rows); strip.row += HEIGHT) body(strip);
    });
}
