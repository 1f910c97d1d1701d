// COARSE, a block type that no file has, for matrices that only calibration multiplies by. A block is 256 weights after
// a Hadamard rotation, which spreads any outlier over the block. One scale and six bits then leave less error than
// Q5_K's sub-scales do, and a matmul is nothing but dot products.

struct CoarseBlock {
    enum : int { size = 256, vectors = size / LANES, top = 31 };
    float scale;
    signed char codes[size];
};

// Fixed random signs, without which a constant block would rotate to a single outlier.
struct CoarseSigns {
    alignas(64) float sign[CoarseBlock::size] = {};
    constexpr CoarseSigns() {
        unsigned state = 1;
        for (float& value : sign) {
            state = state * 1664525u + 1013904223u;
            value = state >> 31 ? -1 : 1;
        }
    }
};
constexpr CoarseSigns COARSE_SIGNS;

// The butterflies between elements that lie B apart, and then all wider ones. They make a block 16 times as long.
template <int B = 1>
GS_FN void hadamard(vf* x) {
    GS_UNROLL(16)
    for (int v = 0; v < CoarseBlock::vectors; v++) {
        if constexpr (B < LANES) {
            x[v] = swap_lanes<B>(x[v], AllLanes()) + ((lane_numbers(AllLanes()) & B) != 0 ? -x[v] : x[v]);
        } else if (!(v & B / LANES)) {
            const vf difference = x[v] - x[v + B / LANES];
            x[v] += x[v + B / LANES];
            x[v + B / LANES] = difference;
        }
    }
    if constexpr (2 * B < CoarseBlock::size) hadamard<2 * B>(x);
}

// Rotates a block, and rounds it to codes within ±top. Returns their scale, which is not finite if a value is not.
GS_FN float rotate_and_round(const float* x, int top, int* codes) {
    vf rotated[CoarseBlock::vectors];
    for (int v = 0; v < CoarseBlock::vectors; v++) rotated[v] = load(x + v * LANES) * load(COARSE_SIGNS.sign + v * LANES);
    hadamard(rotated);
    vi tops = {};
    raise_amax(tops, rotated, CoarseBlock::vectors);
    const float amax = amax_value(tops);
    const float inverse = amax > 1e-30f ? top / amax : 0;
    for (int v = 0; v < CoarseBlock::vectors; v++) store((float*)codes + v * LANES, as_float(to_int(round_within(rotated[v] * inverse, -top, top))));
    return amax / (16 * top);
}

void encode_coarse(const float* x, unsigned char* out) {
    CoarseBlock block;
    int codes[CoarseBlock::size];
    block.scale = rotate_and_round(x, CoarseBlock::top, codes);
    for (int i = 0; i < CoarseBlock::size; i++) block.codes[i] = codes[i];
    __builtin_memcpy(out, &block, sizeof block);
}

void decode_coarse(Bytes data, float* out) {
    CoarseBlock block;
    __builtin_memcpy(&block, data, sizeof block);
    vf x[CoarseBlock::vectors];
    for (int i = 0; i < CoarseBlock::size; i++) ((float*)x)[i] = block.codes[i];
    hadamard(x);
    for (int v = 0; v < CoarseBlock::vectors; v++) store(out + v * LANES, x[v] * load(COARSE_SIGNS.sign + v * LANES) * (block.scale / 16));
}
