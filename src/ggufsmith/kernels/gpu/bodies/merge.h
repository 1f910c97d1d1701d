// Joins the results of attention over several shares of the keys, a block for each query. There is
// a thread for each share, whose tally is its highest score and its sum of weights below that.

struct Shared {
    Partials partials;
    float weight[THREADS];
};

KERNEL(merge, IN(float) results, IN(float) tallies, OUT(float) out, INT rows, INT columns, INT shares) {
    SHARED_MEMORY(Shared, shared);
    GS_GLOBAL const float* tally = tallies + 2 * (Offset(vmin(THREAD, shares - 1)) * rows + BLOCK_X);
    const float top = across_block<Highest>(tally[0], shared.partials, THREAD);
    const float weight = THREAD < shares ? tally[1] * two_to(tally[0] - top) : 0.0f;
    shared.weight[THREAD] = weight;
    const float total = across_block<Total>(weight, shared.partials, THREAD);
    for (int column = THREAD; column < columns; column += THREADS) {
        float sum = 0;
        for (int share = 0; share < shares; share++)
            sum = fused(shared.weight[share], results[(Offset(share) * rows + BLOCK_X) * columns + column], sum);
        out[Offset(BLOCK_X) * columns + column] = total == 0 ? 0.0f : sum / total;
    }
}
