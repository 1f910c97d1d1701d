// The recurrence of state-space and delta-net layers, which kernels/ops.py describes. A thread walks one
// channel along the tokens. Its state stays in global memory, where neighbouring threads' cells are adjacent.

KERNEL(scan, IN(float) queries, IN(float) keys, IN(float) values, IN(float) steps, IN(float) strengths, IN(float) paces,
       IN(float) rates, OUT(float) state, OUT(float) out, INT tokens, INT groups, INT heads, INT head_size, INT size, INT rate_count,
       INT delta, INT paced) {
    const int channels = heads * head_size, channel = BLOCK_X * THREADS + THREAD;
    if (channel >= channels) return;
    const int head = channel / head_size, group = head / (heads / groups);
    GS_GLOBAL float* cells = state + Offset(BLOCK_Y) * size * channels + channel;
    GS_GLOBAL const float* rate = rates + head * rate_count;
    for (Offset row = Offset(BLOCK_Y) * tokens; row < Offset(BLOCK_Y + 1) * tokens; row++) {
        const Offset at = (row * groups + group) * size;
        const float step = steps[row * heads + head] * LOG2_E, kept = two_to(step * rate[0]);
        float value = values[row * channels + channel], recalled = 0, result = 0;
        for (int n = 0; n < size; n++) {
            const float own = paced ? step * paces[at + n] : step;
            const float cell = cells[n * channels] * (rate_count == 1 && !paced ? kept : two_to(own * rate[rate_count == 1 ? 0 : n]));
            cells[n * channels] = cell;
            recalled = fused(cell, keys[at + n], recalled);
        }
        if (delta) value = (value - recalled) * strengths[row * heads + head];
        for (int n = 0; n < size; n++) {
            const float cell = fused(value, keys[at + n], cells[n * channels]);
            cells[n * channels] = cell;
            result = fused(cell, queries[at + n], result);
        }
        out[row * channels + channel] = result;
    }
}
