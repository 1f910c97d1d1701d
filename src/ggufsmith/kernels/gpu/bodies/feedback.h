// A warp rounds a span of one row with error feedback, in shared memory. values is [matrices, places, rows], and each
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
GS_FN void assign(const E& encoder, Row& row, int place, int column, float* rounded) {
    float x[GROUP];
    if constexpr (E::group > 1) {
        UNROLL for (int i = 0; i < GROUP; i++)
            x[i] = aimed<TYPE>(shuffle(LANE == (place + i) % 32 ? row.t[place + i] : 0.0f, (place + i) % 32));
        Private own = {};
        own.d = row.block.d, own.scale[0] = row.block.scale[column / State::sub], own.min[0] = row.block.min[column / State::sub];
        encoder.assign(x, row.w + column, 0, own, rounded);
        UNROLL for (int i = 0; i < GROUP; i++)
            if (LANE == 0) row.block.code[column + i] = own.code[i], row.block.negative[column + i] = own.negative[i];
    } else if (LANE == place % 32) {
        x[0] = aimed<TYPE>(row.t[place]);
        encoder.assign(x, row.w + column, column, row.block, rounded);
    }
}

GS_FN void round_block(const Encoder& encoder, const Feedback& f, int first, Row& row) {
    const int stop = first + TYPE::size;
    for (int place = first + LANE; place < stop; place += 32)
        row.x[f.column[place]] = aimed<TYPE>(row.t[place]), row.importance[f.column[place]] = f.importance[place];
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
    KEEP_ROLLED for (int place = stop - GROUP; place >= first; place -= GROUP) {
        const int column = f.column[place], s = column / State::sub;
        if (!(fitted >> s & 1)) {
            for (int own = first + LANE; own < stop; own += 32)
                if (f.column[own] / State::sub == s) row.x[f.column[own]] = aimed<TYPE>(row.t[own]);
            barrier();
            fit_sub(encoder, row, s);
            barrier();
            fitted |= 1u << s;
        }
        float rounded[GROUP] = {};
        assign(encoder, row, place, column, rounded);
        UNROLL for (int i = GROUP - 1; i >= 0; i--) {
            const int at = place + i;
            float error = 0;
            if (LANE == at % 32) error = row.t[at] - rounded[i], row.t[at] = rounded[i];
            error = shuffle(error, at % 32);
            for (int k = LANE; k < at; k += 32) row.t[k] = fma(error, -f.push[at * f.places + k], row.t[k]);
        }
    }
    barrier();
    if (LANE == 0) pack(TYPE(), row.block, row.bytes);
    barrier();
}

KERNEL(feedback, OUT(float) values, IN(signed char) book, IN(short) search, IN(int) column, IN(float) importance, IN(float) push,
       OUT(unsigned char) out, INT places, INT rows) {
    SHARED_MEMORY(Row, row);
    const int blocks = places / TYPE::size;
    const Offset matrix = BLOCK_Y;
    values += matrix * places * rows + BLOCK_X, out += (matrix * rows + BLOCK_X) * blocks * TYPE::bytes;
    const Feedback feedback{column + matrix * places, importance + matrix * places, push + matrix * places * places, places};
    const Encoder encoder(Tables{book, search});
    for (int place = LANE; place < places; place += 32) row.t[place] = values[Offset(place) * rows];
    KEEP_ROLLED for (int block = blocks - 1; block >= 0; block--) {
        round_block(encoder, feedback, block * TYPE::size, row);
        for (int i = LANE; i < TYPE::bytes; i += 32) out[block * TYPE::bytes + i] = (unsigned char)row.bytes[i];
        barrier();
    }
    for (int place = LANE; place < places; place += 32) values[Offset(place) * rows] = row.t[place];
}
