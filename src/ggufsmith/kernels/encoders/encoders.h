// Each format's encoder and the width of its search. More trials lower the error a little further,
// at a cost in time that is nearly proportional.

// Far above any error, and safe to add to.
constexpr float INFINITE = 1e37f;

#include "block.h"
#include "levels.h"
#include "symmetric.h"
#include "affine.h"
#include "grid_search.h"
#include "grid.h"
#include "pack.h"

template <class F> struct EncoderFor;

// `down` and `up` are the negative and positive levels tried for a sub-block's extreme value.
#define GS_SYMMETRIC(F, SUB, LEVELS, DOWN, UP, TOP, SUB_TRIALS) \
    struct F##_Search { \
        typedef GS_BARE LEVELS Levels; \
        enum : int { top = TOP }; \
        static GS_FN Trials down() { Trials t{GS_BARE DOWN}; return {TUNE(10,t.first),TUNE(11,t.last),int(TUNE(12,t.count))}; } \
        static GS_FN Trials up() { Trials t{GS_BARE UP}; return {TUNE(13,t.first),TUNE(14,t.last),int(TUNE(15,t.count))}; } \
        static GS_FN int sub_trials() { return TUNE(16,SUB_TRIALS); } \
    }; \
    template <> struct EncoderFor<F> { typedef SymmetricEncoder<F, SUB, F##_Search> Type; };

// `overhang` is how many levels past the first or last one an end of the range is tried at.
#define GS_AFFINE(F, OVERHANG, REFINEMENTS, TOP, SUB_TRIALS) \
    struct F##_Search { \
        enum : int { top = TOP }; \
        static GS_FN Trials overhang() { Trials t{GS_BARE OVERHANG}; return {TUNE(10,t.first),TUNE(11,t.last),int(TUNE(12,t.count))}; } \
        static GS_FN int refinements() { return TUNE(15,REFINEMENTS); } \
        static GS_FN int sub_trials() { return TUNE(16,SUB_TRIALS); } \
    }; \
    template <> struct EncoderFor<F> { typedef AffineEncoder<F, F##_Search> Type; };

// `size_levels` are the levels tried for a sub-block's typical value.
#define GS_GRID(F, ROUNDER, DIVISOR, SIZE_LEVELS, TOP, SUB_TRIALS) \
    struct F##_Search { \
        typedef GS_BARE ROUNDER Rounder; \
        enum : int { top = TOP, divisor = DIVISOR }; \
        static GS_FN Trials size_levels() { Trials t{GS_BARE SIZE_LEVELS}; return {TUNE(10,t.first),TUNE(11,t.last),int(TUNE(12,t.count))}; } \
        static GS_FN int sub_trials() { return TUNE(16,SUB_TRIALS); } \
    }; \
    template <> struct EncoderFor<F> { typedef GridEncoder<F, F##_Search> Type; };

#define GS_BARE(...) __VA_ARGS__

GS_SYMMETRIC(Q4_0, 32, (Integers<-8, 7>), (-7.0f, -9.2f, 12), (6.6f, 7.4f, 3), 0, 0)
GS_SYMMETRIC(Q5_0, 32, (Integers<-16, 15>), (-14.4f, -17.0f, 12), (14.6f, 15.4f, 3), 0, 0)
GS_SYMMETRIC(Q8_0, 32, (Integers<-127, 127, 0>), (0, 0, 0), (127, 125, 3), 0, 0)
GS_SYMMETRIC(Q1_0, 128, (Signs), (0, 0, 0), (1, 1, 1), 0, 0)
GS_SYMMETRIC(TQ1_0, 256, (Integers<-1, 1>), (0, 0, 0), (1, 3.5f, 6), 0, 0)
GS_SYMMETRIC(TQ2_0, 256, (Integers<-1, 1>), (0, 0, 0), (1, 3.5f, 6), 0, 0)
GS_SYMMETRIC(Q3_K, 16, (Integers<-4, 3>), (-3.2f, -4.9f, 9), (2.7f, 3.5f, 3), 32, 2)
GS_SYMMETRIC(Q6_K, 16, (Integers<-32, 31>), (-29.0f, -32.5f, 12), (0, 0, 0), 128, 2)
GS_SYMMETRIC(IQ4_NL, 32, (UnevenLevels), (-112, -140, 9), (104, 126, 6), 0, 0)
GS_SYMMETRIC(IQ4_XS, 32, (UnevenLevels), (-112, -140, 6), (104, 126, 6), 32, 2)

GS_AFFINE(Q4_1, (-0.4f, 0.5f, 3), 2, 0, 0)
GS_AFFINE(Q5_1, (-0.4f, 0.5f, 3), 2, 0, 0)
GS_AFFINE(Q2_K, (-0.1f, 0.7f, 3), 1, 15, 2)
GS_AFFINE(Q4_K, (-0.4f, 0.5f, 3), 1, 63, 2)
GS_AFFINE(Q5_K, (-0.4f, 0.5f, 3), 1, 63, 2)

GS_GRID(IQ2_XXS, (SignedRounder<8, 3, true>), 8, (21, 21, 1), 15, 3)
GS_GRID(IQ2_XS, (SignedRounder<8, 3, true>), 8, (22, 22, 1), 15, 3)
GS_GRID(IQ2_S, (SignedRounder<8, 3, false>), 8, (23, 23, 1), 15, 3)
GS_GRID(IQ3_XXS, (SignedRounder<4, 8, true>), 4, (26, 26, 1), 15, 3)
GS_GRID(IQ3_S, (SignedRounder<4, 8, false>), 1, (6.5f, 6.5f, 1), 15, 3)
GS_GRID(IQ1_S, (ShiftedRounder<false>), 1, (0.8f, 0.8f, 1), 7, 2)
GS_GRID(IQ1_M, (ShiftedRounder<true>), 1, (0.8f, 0.8f, 1), 7, 2)

template <> struct EncoderFor<MXFP4> { typedef Mxfp4Encoder Type; };

template <class F>
using EncoderOf = typename EncoderFor<F>::Type;

// The four steps in plain order: one block of values in, its bytes out.
template <class F>
GS_FN void encode_block(const EncoderOf<F>& encoder, vf* x, const float* importance, vi* bytes) {
    typedef typename EncoderOf<F>::State State;
    constexpr int group = EncoderOf<F>::group;
    State b;
    vf w[F::size], rounded[group];
    for (int i = 0; i < F::size; i++) x[i] = clamp(x[i], -1e12f, 1e12f);  // keeps sums of squares finite
    weigh<F::size>(x, importance, w);
    encoder.fit_scale(x, w, b);
    for (int s = 0; s < State::subs; s++) {
        const int first = s * State::sub;
        encoder.fit_sub(x + first, w + first, s, b);
        for (int i = 0; i < State::sub; i += group) encoder.assign(x + first + i, w + first + i, first + i, b, rounded);
    }
    pack(F(), b, bytes);
}
