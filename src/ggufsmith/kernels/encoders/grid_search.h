// The exact nearest entry of a grid, under any weights, in every lane at once.
//
// An entry is a first half and a second half, and a half has at most 81 values. The cost of each
// second half is computed once. Each first half then needs the cheapest second half that it occurs
// with, and those sets overlap so much that a few hundred pairwise minimums give them all: about
// 200 for IQ2_S's 1,024 entries. kernels/codebooks.py derives that program from the grid.

// `Dims` values in an entry, each one of `Count` levels.
template <int Dims, int Count>
struct GridSearch {
    enum : int { side = Dims == 8 ? Count * Count : Count, halves = side * side, most_steps = 768 };
    Codebook grid;
    const short *levels, *roots, *entries, *steps;
    int step_count;

    GS_FN explicit GridSearch(const Tables& tables)
        : grid(tables.codebook), levels(tables.search + 1), roots(levels + Count), entries(roots + halves),
          steps(entries + halves * halves), step_count(tables.search[0]) {}

    // Costs are never negative, so they compare as integers, and their low 7 bits can carry a half.
    static GS_FN vi tagged(vf cost, int half) { return (as_int(cost) & ~127) | half; }

    // The least sum of w * (target - scale * level)^2 over the entries; with `entry`, which it is.
    template <bool Locate>
    GS_FN vf nearest(const vf* target, const vf* w, vf scale, vi* entry) const {
        vf cost[Dims][Count], quarter[4][side];
        for (int level = 0; level < Count; level++) {
            vf value = scale * float(levels[level]);
            for (int i = 0; i < Dims; i++) cost[i][level] = w[i] * (target[i] - value) * (target[i] - value);
        }
        for (int q = 0; q < 4; q++)
            for (int k = 0; k < side; k++) {
                if constexpr (Dims == 8) quarter[q][k] = cost[2 * q][k / Count] + cost[2 * q + 1][k % Count];
                else quarter[q][k] = cost[q][k];
            }

        vi slot[halves + 1 + most_steps];
        for (int i = 0; i < side; i++)
            for (int j = 0; j < side; j++) {
                vf sum = quarter[2][i] + quarter[3][j];
                slot[i * side + j] = Locate ? tagged(sum, i * side + j) : as_int(sum);
            }
        slot[halves] = as_int(splat(INFINITE));  // for a first half that no entry has
        GS_UNROLL(4)
        for (int i = 0; i < step_count; i++) slot[halves + 1 + i] = vmin(slot[steps[2 * i]], slot[steps[2 * i + 1]]);

        vi best = slot[halves];
        for (int i = 0; i < side; i++) {
            vi row = slot[halves];
            for (int j = 0; j < side; j++) {
                vf sum = quarter[1][j] + as_float(slot[roots[i * side + j]]);
                row = vmin(row, Locate ? tagged(sum + quarter[0][i], i * side + j) : as_int(sum));
            }
            best = vmin(best, Locate ? row : as_int(as_float(row) + quarter[0][i]));
        }
        if constexpr (Locate)
            for (int lane = 0; lane < LANES; lane++) {
                int first = lane_of(best, lane) & 127, second = lane_of(slot[roots[first]], lane) & 127;
                set_lane(*entry, lane, entries[first * halves + second]);
            }
        return as_float(best);
    }

    GS_FN void levels_of(vi entry, vf* out) const {
        for (int word = 0; word < Dims / 4; word++) {
            vi bytes = {};
            for (int lane = 0; lane < LANES; lane++)
                set_lane(bytes, lane, int(codebook_word(grid, lane_of(entry, lane) * (Dims / 4) + word)));
            for (int i = 0; i < 4; i++) out[4 * word + i] = to_float(((bytes >> 8 * i & 255) ^ 128) - 128);
        }
    }
};
