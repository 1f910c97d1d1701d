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

// Asks for one of the equal `Shares` of that many bytes. A long burst of requests would stall the loads behind it.
template <int Bytes, int Shares>
GS_FN void fetch_share(const void* bytes, unsigned share) {
    GS_UNROLL(16)
    for (int at = 0; at < Bytes / Shares; at += 64) __builtin_prefetch((const char*)bytes + share * (Bytes / Shares) + at);
}

// Asks for HEIGHT floats, however they are aligned.
GS_FN void fetch_strip_row(const float* x) {
    for (int i = 0; i < HEIGHT; i += 16) __builtin_prefetch(x + i, 0, 2);
    __builtin_prefetch(x + HEIGHT - 1, 0, 2);
}

// One strip of one matrix, and the run of output rows that it is applied for.
struct Strip {
    const Matmul& job;
    Matrix weights;
    int64_t bytes, matrix, row, first, count;

    GS_FN Bytes data() const { return weights.data + row / HEIGHT * bytes; }
    GS_FN int64_t token(int64_t i) const { return job.token ? job.token[first + i] : first + i; }

    // Asks for some of the `total` parts of the next strip's weights, so that they have left main
    // memory by the time they are unpacked.
    GS_FN void prefetch(int64_t part, int64_t parts, int64_t total) const {
        if (row + HEIGHT >= weights.rows) return;
        for (int64_t at = bytes * part / total, end = bytes * (part + parts) / total; at < end; at += 64)
            __builtin_prefetch(data() + bytes + at, 0, 2);
    }

    // Asks for the memory that `write` will fill for those rows, which would otherwise hold up the stores behind it.
    GS_FN void fetch_outputs(int64_t i, int rows) const {
        for (int t = 0; t < rows; t++) fetch_strip_row(job.output + (first + i + t) * weights.rows + row);
    }

    GS_FN void write(int64_t i, const vf* sum) const {
        GS_UNROLL(2)
        for (int r = 0; r < STRIP; r++) {
            const int64_t at = row + r * LANES;
            store(job.output + (first + i) * weights.rows + at, sum[r], weights.rows - at);
        }
    }
};

// How far ahead a kernel asks for its inputs, in runs of 256. A batch's inputs are too large for the second cache.
constexpr int RUNS_AHEAD = 3;

// A matmul's rounded inputs, as one stream in the order that its kernel reads them:
// for each matrix [tile of its output rows][run of columns][Tile].
template <class Input, int Tile>
struct TiledInputs {
    Input* inputs;
    int64_t runs;

    // The first run of the i-th output row of a matrix whose rows start at `first`. Its next run is Tile further on.
    GS_FN Input* at(int64_t matrix, int64_t first, int64_t i) const { return inputs + (first + matrix * (Tile - 1) + i / Tile * Tile) * runs + i % Tile; }
    GS_FN const Input* at(const Strip& strip, int64_t i) const { return at(strip.matrix, strip.first, i); }

    // round(x, input) rounds one run. A token that several matrices meet is rounded once, and copied.
    template <class Round>
    TiledInputs(Pool& pool, const Matmul& job, int64_t run, const Round& round) : runs(job.weights.columns / run) {
        const int64_t outputs = job.offsets[job.matrices];
        const int64_t rows = outputs + job.matrices * (Tile - 1);
        inputs = (Input*)scratch(Scratch::call, (rows + (job.token ? job.input_rows : 0)) * runs * sizeof(Input));
        Input* of_token = inputs + rows * runs;
        if (job.token)
            for_each_row(pool, job.input_rows, job.weights.columns, [&](int64_t row) {
                for (int64_t i = row * runs; i < (row + 1) * runs; i++) round(job.input + i * run, of_token[i]);
            });
        for_each_row(pool, outputs, job.weights.columns / (job.token ? 4 : 1), [&](int64_t row) {
            const int64_t matrix = matrix_of(job, row);
            Input* to = at(matrix, job.offsets[matrix], row - job.offsets[matrix]);
            for (int64_t i = 0; i < runs; i++) {
                if (job.token) to[i * Tile] = of_token[job.token[row] * runs + i];
                else round(job.input + (row * runs + i) * run, to[i * Tile]);
            }
        });
    }

    static int64_t matrix_of(const Matmul& job, int64_t output_row) {
        int64_t low = 0;
        for (int64_t high = job.matrices; high - low > 1;) {
            const int64_t middle = (low + high) / 2;
            if (job.offsets[middle] <= output_row) low = middle;
            else high = middle;
        }
        return low;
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
        Strip strip{job, job.weights, bytes, m, first, job.offsets[m], job.offsets[m + 1] - job.offsets[m]};
        strip.weights.data += m * stride;
        for (; strip.count > 0 && strip.row < least(first + span, rows); strip.row += HEIGHT) body(strip);
    });
}
