// What encoders/grid_search.h finds, to the bit, but by a whole warp and in registers alone. Each thread tries its
// share of the ENTRIES. Rounded sums never fall as a term grows, so the least sum is the sum of the least terms.
#define GS_OWN_GRID_SEARCH

struct Least { static GS_FN float of(float a, float b) { return as_float(vmin(as_int(a), as_int(b))); } };

GS_FN int least_in_warp(int x) { return as_int(across_lanes<Least, 32>(as_float(x), LANE)); }

template <int Dims, int Count>
struct GridSearch {
    Codebook grid;
    float levels[Count];

    GS_FN explicit GridSearch(const Tables& tables) : grid(tables.codebook) {
        UNROLL for (int i = 0; i < Count; i++) levels[i] = tables.search[1 + i];
    }

    GS_FN void levels_of(int entry, float* out) const {
        UNROLL for (int word = 0; word < Dims / 4; word++) {
            const int bytes = int(codebook_word(grid, entry * (Dims / 4) + word));
            UNROLL for (int i = 0; i < 4; i++) out[4 * word + i] = float(((bytes >> 8 * i & 255) ^ 128) - 128);
        }
    }

    // A cost with the number of its half in the low bits, which settles ties.
    GS_FN int tagged(float cost, const float* half) const {
        int number = 0;
        UNROLL for (int i = 0; i < Dims / 2; i++) {
            number *= Count;
            UNROLL for (int k = 1; k < Count; k++) number += half[i] >= levels[k];
        }
        return (as_int(cost) & ~127) | number;
    }

    template <bool Locate>
    GS_FN float nearest(const float* target, const float* w, float scale, int* entry) const {
        constexpr int none = 0x7fffffff;
        int best = none, best_second = none, found = none;
        KEEP_ROLLED for (int tried = LANE; tried < ENTRIES; tried += 32) {
            float level[Dims], cost[Dims], quarter[4];
            levels_of(tried, level);
            UNROLL for (int i = 0; i < Dims; i++) {
                const float miss = target[i] - scale * level[i];
                cost[i] = w[i] * miss * miss;
            }
            UNROLL for (int q = 0; q < 4; q++) quarter[q] = Dims == 8 ? cost[2 * q % Dims] + cost[(2 * q + 1) % Dims] : cost[q];
            const float later = quarter[2] + quarter[3];
            const int second = Locate ? tagged(later, level + Dims / 2) : as_int(later);
            const float sum = quarter[1] + as_float(second) + quarter[0];
            const int whole = Locate ? tagged(sum, level) : as_int(sum);
            if (whole < best || (whole == best && second < best_second)) best = whole, best_second = second, found = tried;
        }
        const int least = least_in_warp(best);
        if constexpr (Locate) {
            const int second = least_in_warp(best == least ? best_second : none);
            *entry = least_in_warp(best == least && best_second == second ? found : none);
        }
        return as_float(least);
    }
};
