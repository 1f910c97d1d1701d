// The steps of the CPU's encoders, on a block that a warp keeps in shared memory.
//
// A block for each thread would be faster, but takes up to 9 kB of stack. The driver sets a stack aside for every
// thread that a GPU can hold, which comes to gigabytes.
#include "lane.h"
#include "warp_search.h"
#include "../../encoders/encoders.h"

typedef EncoderOf<TYPE> Encoder;
typedef Encoder::State State;
enum : int {
    GROUP = Encoder::group,
    CHUNKS = TYPE::size / 32,     // a thread brings one value of each
    SUB_STRIDE = State::sub + 4,  // so that threads with a sub-block each read different banks
};

struct alignas(16) SharedBlock {
    float w[State::subs * SUB_STRIDE];
    union { float x[State::subs * SUB_STRIDE]; int bytes[TYPE::bytes]; };
    State state;
};

// Where a column is in `x` and `w`.
GS_FN int cell_of(int column) { return column / State::sub * SUB_STRIDE + column % State::sub; }

// The whole warp takes each step of a grid's encoder, and each thread then has the results in one of these.
typedef Block<8, 8> Private;

// A thread's share of a block's values.
struct Values {
    int column[CHUNKS];
    float x[CHUNKS], importance[CHUNKS];
};

// Fills `x` and `w`, as scale_importance and weigh_for do.
GS_FN void weigh_block(const Values& mine, SharedBlock& block) {
    float amax = 0, top = 0;
    UNROLL for (int c = 0; c < CHUNKS; c++) {
        block.x[cell_of(mine.column[c])] = mine.x[c];
        amax = larger_size(amax, mine.x[c]);
        top = vmax(mine.importance[c], top);
    }
    top = across_lanes<Highest, 32>(top, LANE);
    const float inverse = ratio(1, across_lanes<Amax, 32>(amax, LANE));
    barrier();

    float own_sum = 0, sums[4];
    for (int column = 0; column < TYPE::size; column += 4) {
        const float t = block.x[cell_of(column) + LANE % 4] * inverse;
        own_sum += t * t;
    }
    UNROLL for (int k = 0; k < 4; k++) sums[k] = shuffle(own_sum, k);
    const float power = twice_mean_square<TYPE::size>(sums);
    UNROLL for (int c = 0; c < CHUNKS; c++) {
        const float t = mine.x[c] * inverse;
        block.w[cell_of(mine.column[c])] = error_weight<IS_STEERED<TYPE>>(relative_importance(mine.importance[c], top), power, t * t);
    }
    barrier();
}

// In these steps, a grid's sub-block takes the whole warp, and any other sub-block one thread.

template <class E>
GS_FN void fit_ideal(const E& encoder, int s, SharedBlock& block) {
    const float *x = block.x + s * SUB_STRIDE, *w = block.w + s * SUB_STRIDE;
    if constexpr (E::group > 1) {
        Private own;
        encoder.fit_ideal(x, w, 0, own);
        if (LANE == 0) block.state.ideal[s] = own.ideal[0], block.state.curvature[s] = own.curvature[0];
    } else encoder.fit_ideal(x, w, s, block.state);
}

// A grid tries more sub-scales if it is `Thorough`.
template <bool Thorough, class E>
GS_FN void fit_sub(const E& encoder, int s, SharedBlock& block) {
    const float *x = block.x + s * SUB_STRIDE, *w = block.w + s * SUB_STRIDE;
    if constexpr (E::group > 1) {
        Private own;
        own.d = block.state.d, own.ideal[0] = block.state.ideal[s];
        if constexpr (Thorough) encoder.fit_sub(x, w, 0, own, E::thorough_trials);
        else encoder.fit_sub(x, w, 0, own);
        if (LANE == 0) block.state.scale[s] = own.scale[0], block.state.min[s] = own.min[0];
    } else encoder.fit_sub(x, w, s, block.state);
}

// Rounds a grid's group of values x, which starts at that column. Every thread gets the `rounded` values.
template <class E>
GS_FN void assign_group(const E& encoder, const float* x, int column, SharedBlock& block, float* rounded) {
    State& state = block.state;
    Private own = {};
    own.d = state.d, own.scale[0] = state.scale[column / State::sub], own.min[0] = state.min[column / State::sub];
    encoder.assign(x, block.w + cell_of(column), 0, own, rounded);
    UNROLL for (int i = 0; i < GROUP; i++)
        if (LANE == 0) state.code[column + i] = own.code[i], state.negative[column + i] = own.negative[i];
}

// Each sub-block of that many blocks, as the steps above take them.
#define EACH_SUB_BLOCK(i, blocks) KEEP_ROLLED for (int i = GROUP > 1 ? 0 : LANE; i < (blocks) * State::subs; i += GROUP > 1 ? 1 : 32)
