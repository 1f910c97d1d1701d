// Sets of levels that a single weight is rounded to. Each takes a value and the inverse of its
// scale: `near` is the level used while searching, and `choose` gives the nearest and its code.

template <int Low, int High, int Bias = -Low>
struct Integers {
    GS_FN explicit Integers(Codebook = nullptr) {}
    GS_FN vf near(vf x, vf inverse) const { return settle(fma(x, inverse, splat(ROUNDER)), Low, High); }
    GS_FN vf choose(vf x, vf inverse, vi& code) const {
        vf level = near(x, inverse);
        code = to_int(level) + Bias;
        return level;
    }
};

// 1, 3, 5 ... 2 * High + 1: the sub-scales of the grid formats.
template <int High>
struct OddIntegers {
    GS_FN vf near(vf x, vf inverse) const {
        return round_within(fma(x, inverse * 0.5f, splat(-0.5f)), 0, High) * 2.0f + 1.0f;
    }
};

struct Signs {
    GS_FN explicit Signs(Codebook) {}
    GS_FN vf near(vf x, vf) const { return x < 0.0f ? splat(-1) : splat(1); }
    GS_FN vf choose(vf x, vf inverse, vi& code) const {
        code = x < 0.0f ? splat_int(0) : splat_int(1);
        return near(x, inverse);
    }
};

// IQ4's sixteen uneven levels, from -127 to 113.
struct UnevenLevels {
    ByteTable table;  // level + 127
    GS_FN explicit UnevenLevels(Codebook levels) : table(byte_table(levels, 127)) {}

    // A cubic, fitted to the midpoints between levels, that is within 0.13 of t's index among them.
    static GS_FN vf approximate_index(vf t) {
        vf slope = fma(fma(t, splat(-1.493e-6f), splat(-1.203e-5f)), t, splat(0.08174f));
        return fma(slope, t, splat(7.904f));
    }
    GS_FN vf level(vi code) const { return to_float(look_up(table, code)) - 127.0f; }
    GS_FN vf near(vf x, vf inverse) const { return level(to_int(approximate_index(clamp(x * inverse, -125, 110)) + 0.5f)); }
    GS_FN vf choose(vf x, vf inverse, vi& code) const {
        vf t = clamp(x * inverse, -125, 110);
        vi below = vmin(to_int(approximate_index(t)), splat_int(14));
        vf low = level(below), high = level(below + 1);
        auto up = t + t > low + high;
        code = up ? below + 1 : below;
        return up ? high : low;
    }
};

// The levels of MXFP4 and NVFP4, doubled: 0, 1, 2, 3, 4, 6, 8, 12 and their negatives.
struct Fp4Levels {
    GS_FN vf choose(vf x, vf inverse, vi& code) const {
        vf t = magnitude(x * inverse);
        vf index = t > 10.0f ? splat(7) : t > 7.0f ? splat(6) : t > 5.0f ? splat(5) : round_within(t, 0, 4);
        vf level = index > 6.0f ? splat(12) : index > 4.0f ? index * 2.0f - 4.0f : index;
        code = to_int(index) + (x * index < 0.0f ? splat_int(8) : splat_int(0));
        return x < 0.0f ? -level : level;
    }
    GS_FN vf near(vf x, vf inverse) const {
        vi code;
        return choose(x, inverse, code);
    }
};
