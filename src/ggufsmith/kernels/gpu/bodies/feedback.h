// A warp rounds a span of one row with error feedback, in shared memory. values is [matrices, positions, rows], and each
// matrix has tables of its own. A thread owns every 32nd target, and alone reads or moves it.
//
// Positions go in chunks of 32, a thread for each. Within a chunk, errors pass from register to register. They reach
// the earlier chunks afterwards, in the same order as on the CPU.
#include "warp_block.h"
#include "../../encoders/feedback.h"

enum : int {
    RUN = State::sub < 32 ? State::sub : 32,  // positions of a chunk that are in one sub-block
    STEP = GROUP > 1 ? GROUP : 16,            // positions whose coefficients are loaded at once
};

struct Row {
    SharedBlock block;
    float t[256];
};

// A thread's position in a chunk. `rounded` and `error` are known once its turn has come.
struct Position {
    int column;
    float target, rounded, error;
};

// Rounds the STEP positions of sub-block `s` that the lanes from `first_lane` on own, and moves the chunk's other targets.
// `coefficients` are those of the chunk's first position for this thread's.
template <class E>
GS_FN void round_step(const E& encoder, const float* coefficients, int stride, int first_lane, int s, Position& mine, SharedBlock& block) {
    float coefficient[STEP], rounded[GROUP];
    UNROLL for (int i = 0; i < STEP; i++) coefficient[i] = coefficients[(first_lane + i) * stride];
    typename E::State own;  // only its first sub-block and code are used, so it stays in registers
    if constexpr (E::group > 1) {
        float x[GROUP];
        UNROLL for (int i = 0; i < GROUP; i++) x[i] = stretched_target<TYPE>(shuffle(mine.target, first_lane + i));
        assign_group(encoder, x, shuffle(mine.column, first_lane), block, rounded);
    } else {
        own.d = block.state.d, own.scale[0] = block.state.scale[s];
        if constexpr (TYPE::has_min != 0) own.dmin = block.state.dmin, own.min[0] = block.state.min[s];
    }

    UNROLL for (int i = STEP - 1; i >= 0; i--) {
        const bool is_my_turn = LANE == first_lane + i;
        if constexpr (E::group == 1) {  // every thread rounds its target as it stands
            const float x = stretched_target<TYPE>(mine.target);
            encoder.assign(&x, nullptr, 0, own, rounded);
            if (is_my_turn) block.state.code[mine.column] = own.code[0];
        }
        const float error = mine.target - rounded[i % GROUP];
        if (is_my_turn) mine.rounded = rounded[i % GROUP], mine.error = error;
        mine.target = fma(shuffle(error, first_lane + i), -coefficient[i], mine.target);
    }
}

GS_FN void round_chunk(const Encoder& encoder, const Feedback& f, int first, Row& row) {
    const float* coefficients = f.coefficients + first * f.positions + LANE;
    Position mine = {f.column[first + LANE], row.t[first + LANE], 0, 0};
    KEEP_ROLLED for (int run = 32 - RUN; run >= 0; run -= RUN) {
        const int s = shuffle(mine.column, run) / State::sub;
        if (LANE >= run && LANE < run + RUN) row.block.x[cell_of(mine.column)] = stretched_target<TYPE>(mine.target);
        barrier();
        if (GROUP > 1 || LANE == 0) fit_sub<true>(encoder, s, row.block);
        barrier();
        KEEP_ROLLED for (int lane = run + RUN - STEP; lane >= run; lane -= STEP)
            round_step(encoder, coefficients + first, f.positions, lane, s, mine, row.block);
    }
    row.t[first + LANE] = mine.rounded;

    KEEP_ROLLED for (int earlier = 0; earlier < first; earlier += 32) {
        float target = row.t[earlier + LANE];
        UNROLL for (int i = 31; i >= 0; i--) target = fma(shuffle(mine.error, i), -coefficients[i * f.positions + earlier], target);
        row.t[earlier + LANE] = target;
    }
}

GS_FN void round_block(const Encoder& encoder, const Feedback& f, int first, Row& row) {
    Values mine;
    UNROLL for (int c = 0; c < CHUNKS; c++) {
        const int position = first + 32 * c + LANE;
        mine.column[c] = f.column[position];
        mine.x[c] = stretched_target<TYPE>(row.t[position]);
        mine.importance[c] = f.importance[position];
    }
    weigh_block(mine, row.block);
    EACH_SUB_BLOCK(s, 1) fit_ideal(encoder, s, row.block);
    barrier();
    if (LANE == 0) encoder.fit_scale(row.block.state);
    KEEP_ROLLED for (int chunk = CHUNKS - 1; chunk >= 0; chunk--) round_chunk(encoder, f, first + 32 * chunk, row);
    barrier();
    if (LANE == 0) pack(TYPE(), row.block.state, row.block.bytes);
    barrier();
}

KERNEL(feedback, OUT(float) values, IN(signed char) codebook, IN(int) search, IN(int) column, IN(float) importance, IN(float) coefficients,
       OUT(unsigned char) out, INT positions, INT rows) {
    SHARED_MEMORY(Row, row);
    const int blocks = positions / TYPE::size;
    const Offset matrix = BLOCK_Y;
    values += matrix * positions * rows + BLOCK_X, out += (matrix * rows + BLOCK_X) * blocks * TYPE::bytes;
    const Feedback feedback{column + matrix * positions, importance + matrix * positions, coefficients + matrix * positions * positions, positions};
    const Encoder encoder(Tables{codebook, search});
    for (int position = LANE; position < positions; position += 32) row.t[position] = values[Offset(position) * rows];
    KEEP_ROLLED for (int block = blocks - 1; block >= 0; block--) {
        round_block(encoder, feedback, block * TYPE::size, row);
        for (int i = LANE; i < TYPE::bytes; i += 32) out[block * TYPE::bytes + i] = (unsigned char)row.block.bytes[i];
        barrier();
    }
    for (int position = LANE; position < positions; position += 32) values[Offset(position) * rows] = row.t[position];
}
