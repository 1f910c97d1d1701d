// The recurrence of state-space and delta-net layers, which `Recurrence` in kernels/operands.py describes.
// Each lane holds the state of one channel and walks along the tokens, so a result depends on no other
// sequence, nor on where a text was cut into batches.

// Four running sums in turn, which overlap in the pipeline.
GS_FN vf read_state(const vf* cells, const float* by, int64_t size) {
    vf a = {}, b = {}, c = {}, d = {};
    for (int64_t n = 0; n < size; n++) {
        const vf next = fma(cells[n], splat(by[n]), a);
        a = b, b = c, c = d, d = next;
    }
    return (a + b) + (c + d);
}

// `count` channels from `first`, all of one group.
void scan_channels(const Scan& s, int64_t sequence, int64_t group, int64_t first, int64_t count) {
    const int64_t channels = s.heads * s.head_size, size = s.state_size;
    vf *cells = (vf*)scratch(Scratch::task, (size + s.A_columns) * sizeof(vf)), *A = cells + size;
    float* state = s.state + sequence * size * channels + first;
    int64_t head[LANES];
    for (int i = 0; i < LANES; i++) head[i] = (first + least(i, count - 1)) / s.head_size;
    auto by_head = [&](const float* values, int64_t stride) {
        vf x = {};
        for (int i = 0; i < LANES; i++) x[i] = values[head[i] * stride];
        return x;
    };
    for (int64_t n = 0; n < size; n++) cells[n] = load(state + n * channels, count);
    for (int64_t n = 0; n < s.A_columns; n++) A[n] = by_head(s.A + n, s.A_columns);

    for (int64_t row = sequence * s.tokens; row < (sequence + 1) * s.tokens; row++) {
        const float *query = s.queries + (row * s.groups + group) * size, *key = s.keys + (row * s.groups + group) * size;
        const vf dt = by_head(s.dt + row * s.heads, 1), decay = exp_negative(dt * A[0]);
        const float* g = s.g ? s.g + (row * s.groups + group) * size : nullptr;
        if (s.A_columns == 1 && !g) for (int64_t n = 0; n < size; n++) cells[n] *= decay;
        else for (int64_t n = 0; n < size; n++) cells[n] *= exp_negative((g ? dt * g[n] : dt) * A[s.A_columns == 1 ? 0 : n]);
        vf value = load(s.values + row * channels + first, count);
        if (s.beta) value = (value - read_state(cells, key, size)) * by_head(s.beta + row * s.heads, 1);
        for (int64_t n = 0; n < size; n++) cells[n] = fma(value, splat(key[n]), cells[n]);
        store(s.output + row * channels + first, read_state(cells, query, size), count);
    }
    for (int64_t n = 0; n < size; n++) store(state + n * channels, cells[n], count);
}

void scan(Pool& pool, const Scan& s) {
    const int64_t width = s.heads / s.groups * s.head_size, strips = cdiv(width, LANES);
    parallel(pool, s.sequences * s.groups * strips, [&](int64_t task) {
        const int64_t group = task / strips % s.groups, skipped = task % strips * LANES;
        scan_channels(s, task / strips / s.groups, group, group * width + skipped, least(LANES, width - skipped));
    });
}
