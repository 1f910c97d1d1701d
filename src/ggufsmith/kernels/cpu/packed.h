// A panel with its codes narrowed to bit planes and its sub-scales to bytes. Weights that stay in
// memory are kept so: a few shifts and masks then give a vector of codes, whatever the format.

// The magnitudes of a grid's codes, which have either sign. A grid's codes, and those of a codebook of
// sixteen levels, are packed as their index in a list.
struct Magnitudes { int count; signed char value[8]; };
template <class F> constexpr Magnitudes LISTED{};
#define GS_LIST(F, ...) template <> constexpr Magnitudes LISTED<F>{__VA_ARGS__};
GS_LISTED(GS_LIST)
#undef GS_LIST

// `levels` are a panel's codes by their index. Without a list, they follow the first one.
struct Coding {
    ByteTable levels;
    short bias;
};

template <class F>
Coding coding_of(Codebook codebook) {
    constexpr Magnitudes sizes = LISTED<F>;
    constexpr int bias = PanelOf<F>::template bias<F>;
    signed char levels[16];
    for (int i = 0; i < 16; i++) levels[i] = !sizes.count ? F::lowest : sizes.value[0] ? sizes.value[i / 2] * (i % 2 ? -1 : 1) : codebook[i];
    return {byte_table(levels, bias), bias};
}

template <class P, int Bits, int Listed>
struct Packed {
    typedef typename P::Dot Dot;
    // A code's `low` bits are in one set of planes, and the rest in another.
    static constexpr int low = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2, high = Bits - low, words = P::subs / 4;

    // d, then dmin if there is one. Then words of four sub-scales, in the order 0, 2, 1, 3, and of minimums.
    vi head[(1 + P::has_min) * (1 + words)][STRIP];
    vi planes[P::run / 32][Bits][STRIP];

    static constexpr int SCALES = 1 + P::has_min, MINS = SCALES + words;
    static constexpr int byte_of(int s) { return (s & 1) << 4 | (s & 2) << 2; }

    GS_APART void narrow(const P& panel, const Coding& coding) {
        __builtin_memset(this, 0, sizeof *this);
        for (int r = 0; r < STRIP; r++) {
            head[0][r] = as_int(panel.d[r]);
            if constexpr (P::has_min) head[1][r] = as_int(panel.dmin[r]);
            GS_UNROLL(1)
            for (int s = 0; s < 4 * words; s++) {
                head[SCALES + s / 4][r] |= (vi)((vu)(Dot::scale_of(panel.scales[s][r]) & 255) << byte_of(s));
                if constexpr (P::has_min) head[MINS + s / 4][r] |= (panel.shifts[s / 2][r] >> s % 2 * 16 & 255) << byte_of(s);
            }
            GS_UNROLL(1)
            for (unsigned k = 0; k < P::run / 4; k++) {
                const vb code = (vb)panel.codes[k][r];
                vb index = Listed ? vb{} : code - coding.levels;
                for (unsigned char i = 1; i < Listed; i++) index = code == coding.levels[i] ? vb{} + i : index;
                planes[k / 8][k % 8 * low / 8][r] |= (vi)(((vu)index & each_byte((1 << low) - 1)) << k * low % 8);
                if constexpr (high > 0) planes[k / 8][low + k % 8 * high / 8][r] |= (vi)(((vu)index >> low & each_byte((1 << high) - 1)) << k * high % 8);
            }
        }
    }

    // Reads as a panel does.
    struct Reader {
        enum : int { step = 8, folded = false };
        const Packed& packed;
        const Coding& coding;

        GS_FN vi code(unsigned first, int k, int r) const {
            const auto& planes = packed.planes[first / 8];
            vu index = (vu)planes[k * low / 8][r] >> k * low % 8 & each_byte((1 << low) - 1);
            if constexpr (high > 0) {
                const vu rest = (vu)planes[low + k * high / 8][r];
                const int up = low - k * high % 8;
                index |= (up < 0 ? rest >> -up : rest << up) & each_byte(((1 << high) - 1) << low);
            }
            return Listed ? look_up_bytes(coding.levels, (vi)index) : Dot::is_unsigned ? (vi)index : (vi)((vb)index + coding.levels);
        }
        GS_FN vi scale(unsigned s, int r) const {
            if constexpr (words == 0) return Dot::multiplier(splat_int(1));
            else return Dot::multiplier((vi)((vu)packed.head[SCALES + s / 4][r] << (24 - byte_of(s))) >> 24);
        }
        GS_FN vi shift(int p, int r) const {
            if constexpr (words == 0) return splat_int(P::has_min ? 1 : coding.bias);
            else {
                const vu word = (vu)packed.head[(P::has_min ? MINS : SCALES) + p / 2][r];
                const vs pair = (vs)(p % 2 ? word : word << 8) >> 8;
                return (vi)(P::has_min ? pair : pair * coding.bias);
            }
        }
        GS_FN vf factor(int r) const { return as_float(packed.head[0][r]); }
        GS_FN vf min_factor(int r) const { return as_float(packed.head[P::has_min][r]); }
        GS_FN void reach(unsigned first) const {
            constexpr int share = sizeof(Packed) / (P::run / 32);
            Bytes here = (Bytes)&packed + first / 8 * share;
            fetch_ahead(here, share);
            GS_UNROLL(16)
            for (int at = 0; at < share; at += 64) __builtin_prefetch(here + 1024 + at);
        }
    };

    GS_APART void widen(Coding coding, P& panel) const {
        const Reader w{*this, coding};
        GS_UNROLL(1)
        for (int first = 0; first < P::run / 4; first += 8) {
            w.reach(first);
            for (int r = 0; r < STRIP; r++) {
                constexpr int subs = P::subs / (P::run / 32);
                vi scale[subs], code[8];
                for (int h = 0; h < subs; h++) scale[h] = w.scale(first / 8 * subs + h, r);
                GS_UNROLL(8)
                for (int k = 0; k < 8; k++) code[k] = w.code(first, k, r);
                GS_UNROLL(8)
                for (int k = 0; k < 8; k++) panel.codes[first + k][r] = P::folded ? P::fold(code[k], scale[k * subs / 8], coding.bias) : code[k];
                for (int h = 0; h < subs; h++) panel.scales[first / 8 * subs + h][r] = scale[h];
            }
        }
        for (int r = 0; r < STRIP; r++) {
            GS_UNROLL(8)
            for (int p = 0; p < (P::shifted ? P::pairs : 0); p++) panel.shifts[p][r] = w.shift(p, r);
            panel.d[r] = w.factor(r), panel.dmin[r] = w.min_factor(r);
        }
    }

    // A few tokens meet the codes in registers.
    template <int T>
    static GS_APART void multiply(const Strip& strip, Coding coding, const typename P::Inputs& inputs) {
        const Packed* packed = (const Packed*)strip.data();
        const typename P::Input* input = inputs.at(strip, 0);
        vf sum[T][STRIP] = {};
        for (int64_t index = 0; index < inputs.runs; index++) P::template apply<T>(Reader{packed[index], coding}, input + index * P::tile, sum);
        for (int t = 0; t < T; t++) strip.write(t, sum[t]);
    }
};

constexpr int bits_for(int levels) { return levels <= 4 ? 2 : levels <= 8 ? 3 : levels <= 16 ? 4 : levels <= 32 ? 5 : levels <= 64 ? 6 : 8; }

template <class F>
using PackedOf = Packed<PanelOf<F>, bits_for(LISTED<F>.count ? 2 * LISTED<F>.count : F::highest - F::lowest + 1), 2 * LISTED<F>.count>;
