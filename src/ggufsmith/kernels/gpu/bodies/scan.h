// The recurrence of state-space and delta-net layers, which `Recurrence` in kernels/operands.py describes.
// A thread walks one channel along the tokens.
// The state stays in global memory, where neighbouring threads' cells are adjacent.

KERNEL(scan, IN(float) queries, IN(float) keys, IN(float) values, IN(float) dt, IN(float) beta, IN(float) g,
       IN(float) A, OUT(float) state, OUT(float) out, INT tokens, INT groups, INT heads, INT head_size, INT size, INT A_columns,
       INT has_beta, INT has_g) {
    const int channels = heads * head_size, channel = BLOCK_X * THREADS + THREAD;
    if (channel >= channels) return;
    const int head = channel / head_size, group = head / (heads / groups);
    GS_GLOBAL float* cells = state + Offset(BLOCK_Y) * size * channels + channel;
    GS_GLOBAL const float* head_A = A + head * A_columns;
    for (Offset row = Offset(BLOCK_Y) * tokens; row < Offset(BLOCK_Y + 1) * tokens; row++) {
        const Offset at = (row * groups + group) * size;
        const float log2_dt = dt[row * heads + head] * LOG2_E, decay = two_to(log2_dt * head_A[0]);
        float value = values[row * channels + channel], recalled = 0, result = 0;
        for (int n = 0; n < size; n++) {
            const float own = has_g ? log2_dt * g[at + n] : log2_dt;
            const float cell = cells[n * channels] * (A_columns == 1 && !has_g ? decay : two_to(own * head_A[A_columns == 1 ? 0 : n]));
            cells[n * channels] = cell;
            recalled = fused(cell, keys[at + n], recalled);
        }
        if (has_beta) value = (value - recalled) * beta[row * heads + head];
        for (int n = 0; n < size; n++) {
            const float cell = fused(value, keys[at + n], cells[n * channels]);
            cells[n * channels] = cell;
            result = fused(cell, queries[at + n], result);
        }
        out[row * channels + channel] = result;
    }
}
