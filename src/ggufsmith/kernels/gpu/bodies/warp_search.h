// What encoders/grid_search.h finds, to the bit, but by a whole warp and in registers alone.
//
// An entry has four quarters, and a quarter has at most nine values. Each lane computes the cost of one value of a front
// quarter, and of a back quarter. Each then tries its share of the ENTRIES, and takes their costs from those lanes.
// Rounded sums never fall as a term grows, so the least sum is the sum of the least terms.
#define GS_OWN_GRID_SEARCH

struct Least { static GS_FN float of(float a, float b) { return as_float(vmin(as_int(a), as_int(b))); } };

GS_FN int least_in_warp(int x) { return as_int(across_lanes<Least, 32>(as_float(x), LANE)); }

template <int Dims, int Count>
struct GridSearch {
    enum : int { length = Dims / 4, side = Dims == 8 ? Count * Count : Count };  // a quarter's weights, and its values
    Codebook grid;
    const int* lanes;      // for each entry, a byte for the lane of each quarter. kernels/codebooks.py makes them.
    float level[length];   // of this lane's value

    GS_FN explicit GridSearch(const Tables& tables) : grid(tables.codebook), lanes(tables.search + Count) {
        const int value = vmin(LANE % 16, side - 1);
        level[0] = float(tables.search[Dims == 8 ? value / Count : value]);
        level[length - 1] = float(tables.search[value % Count]);
    }

    GS_FN void levels_of(int entry, float* out) const {
        UNROLL for (int word = 0; word < Dims / 4; word++) {
            const int bytes = int(codebook_word(grid, entry * (Dims / 4) + word));
            UNROLL for (int i = 0; i < 4; i++) out[4 * word + i] = float(((bytes >> 8 * i & 255) ^ 128) - 128);
        }
    }

    // The cost of this lane's value in a half: of its first quarter in lanes 0 to 15, and of its second in the others.
    GS_FN float quarter_cost(const float* target, const float* w, float scale) const {
        float cost[length];
        UNROLL for (int i = 0; i < length; i++) {
            const float miss = (LANE < 16 ? target[i] : target[length + i]) - scale * level[i];
            cost[i] = (LANE < 16 ? w[i] : w[length + i]) * miss * miss;
        }
        return length == 2 ? cost[0] + cost[length - 1] : cost[0];
    }

    // A cost with the number of its half in the low bits, which settles ties.
    static GS_FN int tagged(float cost, int two_lanes) { return (as_int(cost) & ~127) | ((two_lanes & 15) * side + (two_lanes >> 8 & 15)); }

    template <bool Locate>
    GS_FN float nearest(const float* target, const float* w, float scale, int* entry) const {
        constexpr int none = 0x7fffffff;
        const float front = quarter_cost(target, w, scale), back = quarter_cost(target + Dims / 2, w + Dims / 2, scale);
        int best = none, best_second = none, found = none;
        GS_UNROLL(4) for (int turn = 0; turn < ENTRIES / 32; turn++) {
            const int tried = 32 * turn + LANE, from = lanes[tried];
            const float later = shuffle(back, from >> 16 & 31) + shuffle(back, from >> 24 & 31);
            const int second = Locate ? tagged(later, from >> 16) : as_int(later);
            const float sum = shuffle(front, from >> 8 & 31) + as_float(second) + shuffle(front, from & 31);
            const int whole = Locate ? tagged(sum, from) : as_int(sum);
            if (whole < best || (Locate && whole == best && second < best_second)) best = whole, best_second = second, found = tried;
        }
        const int least = least_in_warp(best);
        if constexpr (Locate) {
            const int second = least_in_warp(best == least ? best_second : none);
            *entry = least_in_warp(best == least && best_second == second ? found : none);
        }
        return as_float(least);
    }
};
