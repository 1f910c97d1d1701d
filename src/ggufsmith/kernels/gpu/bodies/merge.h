// Joins the results of attention over several KV splits, a block for each query and a thread for each split.
// A split's `softmax_stats` are its highest score, and its sum of weights relative to that score.

struct Shared {
    Partials partials;
    float weight[THREADS];
};

KERNEL(merge, IN(float) results, IN(float) softmax_stats, OUT(float) out, INT rows, INT columns, INT kv_splits) {
    SHARED_MEMORY(Shared, shared);
    GS_GLOBAL const float* stats = softmax_stats + 2 * (Offset(vmin(THREAD, kv_splits - 1)) * rows + BLOCK_X);
    const float top = across_block<Highest>(stats[0], shared.partials, THREAD);
    const float weight = THREAD < kv_splits ? stats[1] * two_to(stats[0] - top) : 0.0f;
    shared.weight[THREAD] = weight;
    const float total = across_block<Total>(weight, shared.partials, THREAD);
    for (int column = THREAD; column < columns; column += THREADS) {
        float sum = 0;
        for (int split = 0; split < kv_splits; split++)
            sum = fused(shared.weight[split], results[(Offset(split) * rows + BLOCK_X) * columns + column], sum);
        out[Offset(BLOCK_X) * columns + column] = total == 0 ? 0.0f : sum / total;
    }
}
