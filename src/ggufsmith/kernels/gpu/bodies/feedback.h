// A warp rounds a span of one row with error feedback, in shared memory. values is [matrices, positions, rows], and each
// matrix has tables of its own. A thread owns every 32nd target, and alone reads or moves it.
#include "lane.h"
#include "warp_search.h"
#include "../../encoders/encoders.h"
#include "../../encoders/feedback.h"

typedef EncoderOf<TYPE> Encoder;
typedef Encoder::State State;
enum : int { GROUP = Encoder::group };

struct Row {
    float t[256], importance[TYPE::size], w[TYPE::size];
    union { float x[TYPE::size]; int bytes[TYPE::bytes]; };
    State block;
};

// The whole warp takes each step of a grid's encoder, and each thread then has the results in one of these.
typedef Block<8, 8> Private;

template <class E>
GS_FN void fit_ideals(const E& encoder, Row& row) {
    for (int s = GROUP > 1 ? 0 : LANE; s < State::subs; s += GROUP > 1 ? 1 : 32) {
        const float *x = row.x + s * State::sub, *w = row.w + s * State::sub;
        if constexpr (E::group > 1) {
            Private own;
            encoder.fit_ideal(x, w, 0, own);
            if (LANE == 0) row.block.ideal[s] = own.ideal[0], row.block.curvature[s] = own.curvature[0];
        } else encoder.fit_ideal(x, w, s, row.block);
    }
}

template <class E>
GS_FN void fit_sub(const E& encoder, Row& row, int s) {
    const float *x = row.x + s * State::sub, *w = row.w + s * State::sub;
    if constexpr (E::group > 1) {
        Private own;
        own.d = row.block.d, own.ideal[0] = row.block.ideal[s];
        encoder.fit_sub(x, w, 0, own, E::thorough_trials);
        if (LANE == 0) row.block.scale[s] = own.scale[0], row.block.min[s] = own.min[0];
    } else if (LANE == 0) encoder.fit_sub(x, w, s, row.block);
}

// A grid's results reach every thread, and a single weight's only its owner.
template <class E>
GS_FN void assign(const E& encoder, Row& row, int position, int column, float* rounded) {
    float x[GROUP];
    if constexpr (E::group > 1) {
        UNROLL for (int i = 0; i < GROUP; i++)
            x[i] = stretched_target<TYPE>(shuffle(LANE == (position + i) % 32 ? row.t[position + i] : 0.0f, (position + i) % 32));
        Private own = {};
        own.d = row.block.d, own.scale[0] = row.block.scale[column / State::sub], own.min[0] = row.block.min[column / State::sub];
        encoder.assign(x, row.w + column, 0, own, rounded);
        UNROLL for (int i = 0; i < GROUP; i++)
            if (LANE == 0) row.block.code[column + i] = own.code[i], row.block.negative[column + i] = own.negative[i];
    } else if (LANE == position % 32) {
        x[0] = stretched_target<TYPE>(row.t[position]);
        encoder.assign(x, row.w + column, column, row.block, rounded);
    }
}

GS_FN void round_block(const Encoder& encoder, const Feedback& f, int first, Row& row) {
    const int stop = first + TYPE::size;
    for (int position = first + LANE; position < stop; position += 32)
        row.x[f.column[position]] = stretched_target<TYPE>(row.t[position]), row.importance[f.column[position]] = f.importance[position];
    barrier();
    if (LANE == 0) {
        scale_importance(row.importance, TYPE::size, row.importance);
        weigh_for<TYPE>(row.x, row.importance, row.w);
    }
    barrier();
    fit_ideals(encoder, row);
    barrier();
    if (LANE == 0) encoder.fit_scale(row.block);

    unsigned fitted = 0;
    KEEP_ROLLED for (int position = stop - GROUP; position >= first; position -= GROUP) {
        const int column = f.column[position], s = column / State::sub;
        if (!(fitted >> s & 1)) {
            for (int own = first + LANE; own < stop; own += 32)
                if (f.column[own] / State::sub == s) row.x[f.column[own]] = stretched_target<TYPE>(row.t[own]);
            barrier();
            fit_sub(encoder, row, s);
            barrier();
            fitted |= 1u << s;
        }
        float rounded[GROUP] = {};
        assign(encoder, row, position, column, rounded);
        UNROLL for (int i = GROUP - 1; i >= 0; i--) {
            const int at = position + i;
            float error = 0;
            if (LANE == at % 32) error = row.t[at] - rounded[i], row.t[at] = rounded[i];
            error = shuffle(error, at % 32);
            for (int k = LANE; k < at; k += 32) row.t[k] = fma(error, -f.coefficients[at * f.positions + k], row.t[k]);
        }
    }
    barrier();
    if (LANE == 0) pack(TYPE(), row.block, row.bytes);
    barrier();
}

KERNEL(feedback, OUT(float) values, IN(signed char) codebook, IN(short) search, IN(int) column, IN(float) importance, IN(float) coefficients,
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
        for (int i = LANE; i < TYPE::bytes; i += 32) out[block * TYPE::bytes + i] = (unsigned char)row.bytes[i];
        barrier();
    }
    for (int position = LANE; position < positions; position += 32) values[Offset(position) * rows] = row.t[position];
}
