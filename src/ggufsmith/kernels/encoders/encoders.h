// The kinds of encoder, from which pack.h makes each format's. More trials lower the error a little further,
// at a cost in time that is nearly proportional.

// Far above any error, and safe to add to.
constexpr float INFINITE = 1e37f;

#include "block.h"
#include "levels.h"
#include "symmetric.h"
#include "affine.h"
#ifndef GS_OWN_GRID_SEARCH
#include "grid_search.h"
#endif
#include "grid.h"

template <class F> struct EncoderFor;

// `down` and `up` are the negative and positive levels tried for a sub-block's extreme value.
// `sub_trials` stored sub-scales are then tried around the ideal one.
#define GS_SYMMETRIC(F, SUB, LEVELS, DOWN, UP, TOP, SUB_TRIALS) \
    struct F##_Search { \
        typedef GS_BARE LEVELS Levels; \
        enum : int { top = TOP, sub_trials = SUB_TRIALS }; \
        static GS_FN Trials down() { return {GS_BARE DOWN}; } \
        static GS_FN Trials up() { return {GS_BARE UP}; } \
    }; \
    template <> struct EncoderFor<F> { typedef SymmetricEncoder<F, SUB, F##_Search> Type; };

// `overhang` is how many levels past the first or last one an end of the range is tried at.
#define GS_AFFINE(F, OVERHANG, TOP, SUB_TRIALS) \
    struct F##_Search { \
        enum : int { top = TOP, sub_trials = SUB_TRIALS }; \
        static GS_FN Trials overhang() { return {GS_BARE OVERHANG}; } \
    }; \
    template <> struct EncoderFor<F> { typedef AffineEncoder<F, F##_Search> Type; };

// The first guess at a scale puts a sub-block's typical value at `typical_level`. That value is its
// RMS, moved `amax_fraction` of the way toward 0.45 of its amax.
#define GS_GRID(F, ROUNDER, DIVISOR, TYPICAL_LEVEL, AMAX_FRACTION, TOP, SUB_TRIALS) \
    struct F##_Search { \
        typedef GS_BARE ROUNDER Rounder; \
        enum : int { top = TOP, sub_trials = SUB_TRIALS, divisor = DIVISOR }; \
        static constexpr float typical_level = TYPICAL_LEVEL, amax_fraction = AMAX_FRACTION; \
    }; \
    template <> struct EncoderFor<F> { typedef GridEncoder<F, F##_Search> Type; };

#define GS_BARE(...) __VA_ARGS__

#include "pack.h"

template <class F>
using EncoderOf = typename EncoderFor<F>::Type;

// An importance relative to its block's largest. A floor keeps a column that the calibration never saw
// from being rounded to anything at all.
GS_FN float relative_importance(float importance, float top) { return top > 0 ? importance / top + 1e-7f : 1; }

// Scales a block's importances, if it has any, to at most 1.
GS_FN void scale_importance(const float* importance, int size, float* out) {
    float top = 0;
    for (int i = 0; importance && i < size; i++) top = importance[i] > top ? importance[i] : top;
    for (int i = 0; i < size; i++) out[i] = relative_importance(importance ? importance[i] : 0, top);
}

// A format of signs alone has no choice of level to steer.
template <class F>
constexpr bool IS_STEERED = 8 * F::bytes != F::size + 16;

template <class F>
GS_FN void weigh_for(const vf* x, const float* importance, vf* w) { weigh<F::size, IS_STEERED<F>>(x, importance, w); }

template <class Encoder, class State>
GS_FN void fit_block(const Encoder& encoder, const vf* x, const vf* w, State& b) {
    for (int s = 0; s < State::subs; s++) encoder.fit_ideal(x + s * State::sub, w + s * State::sub, s, b);
    encoder.fit_scale(b);
}

// The steps in plain order: one block of values in, its bytes out.
template <class F>
GS_FN void encode_block(const EncoderOf<F>& encoder, vf* x, const float* importance, vi* bytes) {
    typedef typename EncoderOf<F>::State State;
    constexpr int group = EncoderOf<F>::group;
    State b;
    vf w[F::size], rounded[group];
    for (int i = 0; i < F::size; i++) x[i] = bounded(x[i]);
    weigh_for<F>(x, importance, w);
    fit_block(encoder, x, w, b);
    for (int s = 0; s < State::subs; s++) {
        const int first = s * State::sub;
        encoder.fit_sub(x + first, w + first, s, b);
        for (int i = 0; i < State::sub; i += group) encoder.assign(x + first + i, w + first + i, first + i, b, rounded);
    }
    pack(F(), b, bytes);
}
