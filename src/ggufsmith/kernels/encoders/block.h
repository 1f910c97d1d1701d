// What the encoders share. Each lane of `vf` and `vi` holds one row of the matrix and lanes never
// mix, so the bytes do not depend on the vector width. The files of this folder include nothing:
// a backend supplies `vf`, `vi`, LANES and their operations, as cpu/simd.h does.
//
// An encoder is five steps over the values x and error weights w of one block:
//   fit_ideal   one sub-block's ideal real scale
//   fit_scale   the block's scale, given all of those
//   fit_sub     one sub-block's stored scale, given the block's
//   assign      the codes of one group of columns, given both; also returns the rounded values
//   pack        the block's bytes (pack.h)

// A weight is d * scale * level - dmin * min. A format without sub-scales has scale = min = 1.
template <int Size, int Sub>
struct Block {
    enum : int { size = Size, sub = Sub, subs = Size / Sub };
    vf d, dmin;
    vf ideal[subs], ideal_min[subs];  // what step 1 would choose for d * scale and dmin * min
    vf curvature[subs], weight[subs];  // how fast the error grows as each of those moves off
    vf mean_level[subs];              // how far a sub-block's minimum moves with its scale
    vf scale[subs], min[subs];        // whole numbers
    vi code[Size];                    // as stored; a grid keeps an entry at its first column
    vi negative[Size];                // grids only: 1 for a negative weight or a downward shift
};

GS_FN vf magnitude(vf x) { return as_float(as_int(x) & 0x7fffffff); }
GS_FN vf clamp(vf x, float low, float high) { return vmin(vmax(x, splat(low)), splat(high)); }

// A value whose squares have a finite sum.
GS_FN vf bounded(vf x) { return clamp(x, -1e12f, 1e12f); }

// a / b, or 0 where b is too small to divide by.
GS_FN vf ratio(vf a, vf b) {
    auto usable = magnitude(b) > 1e-25f;
    return usable ? a / (usable ? b : splat(1)) : splat(0);
}

// Adding this leaves the nearest whole number in a float's low bits.
constexpr float ROUNDER = 12582912.0f;

// Takes t + ROUNDER to the whole number nearest t within low..high.
GS_FN vf settle(vf shifted, int low, int high) {
    vi bits = vmin(vmax(as_int(shifted), as_int(splat(ROUNDER + low))), as_int(splat(ROUNDER + high)));
    return as_float(bits) - ROUNDER;
}

GS_FN vf round_within(vf t, int low, int high) { return settle(t + ROUNDER, low, high); }

// The half-precision bits nearest to x, saturating at the largest finite value.
GS_FN vi half_bits(vf x) {
    vf size = vmin(magnitude(x), splat(65504));
    vi bits = as_int(size);
    vi normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    vi subnormal = as_int(size + 0.5f) - as_int(splat(0.5f));
    return (size < 0x1p-14f ? subnormal : normal) | (as_int(x) >> 16 & 0x8000);
}

// No step yields a subnormal float, which a GPU would flush to zero.
GS_FN vf half_value(vi bits) {
    vi rest = bits & 0x7fff;
    vf size = rest < 0x400 ? as_float(rest | as_int(splat(0.5f))) - 0.5f : as_float((rest << 13) + (112 << 23));
    return (bits & 0x8000) != 0 ? -size : size;
}

// The block scale that half precision can store. Its subnormals are far apart, so there the scale
// is rounded away from zero: rounding down would clip the block's largest weights.
GS_FN vf storable(vf d) {
    vf size = magnitude(d);
    size = size < 0x1p-17f ? (size > 0x1p-40f ? size + 0x1p-25f : splat(0)) : size;
    return half_value(half_bits(d < 0.0f ? -size : size));
}

// The value of greatest magnitude, with its sign.
template <int N>
GS_FN vf extreme(const vf* x) {
    vf low = x[0], high = x[0];
    for (int i = 1; i < N; i++) low = vmin(low, x[i]), high = vmax(high, x[i]);
    return -low > high ? low : high;
}

// Twice the mean of N squares, from the sums of every fourth one.
template <int N>
GS_FN vf twice_mean_square(const vf* sums) { return (sums[0] + sums[1] + sums[2] + sums[3] + 1e-6f) * (2.0f / N); }

// The weight of a value's squared error: its column's importance, and with `Steer` also
// sqrt(2 * mean square + x * x), which favours large values as llama-quantize's objective does.
template <bool Steer>
GS_FN vf error_weight(float importance, vf power, vf square) { return importance * (Steer ? vsqrt(power + square) : splat(1)); }

// The weights of a block's errors. Its squares are relative to the largest.
template <int N, bool Steer>
GS_FN void weigh(const vf* x, const float* importance, vf* w) {
    vf inverse = ratio(splat(1), extreme<N>(x)), sums[4] = {};
    for (int i = 0; i < N; i += 4)
        for (int k = 0; k < 4; k++) {
            vf t = x[i + k] * inverse;
            sums[k] += w[i + k] = t * t;
        }
    const vf power = twice_mean_square<N>(sums);
    for (int i = 0; i < N; i++) w[i] = error_weight<Steer>(importance[i], power, w[i]);
}
