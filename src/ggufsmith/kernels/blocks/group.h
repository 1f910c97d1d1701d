// What every block format unpacks to. The files of this folder are header-free C++14, so that any
// backend can compile them. A backend defines GS_FN (how a function is inlined), GS_GLOBAL and
// GS_LOCAL (address spaces of buffers and of locals), `float half_to_float(unsigned)`, and
// `unsigned load32(pointer)`, which may assume only the format's alignment (formats/blocks.py).

typedef GS_GLOBAL const unsigned char* Bytes;
typedef GS_GLOBAL const signed char* Codebook;

// 32 consecutive weights. Weight i is (d * scale[i / 16]) * code[i] - dmin * min[i / 16].
// Codes are unpacked four at a time, as the bytes of a word.
struct Group {
    union {
        unsigned word[8];
        signed char code[32];
    };
    float d, dmin;
    int scale[2], min[2];
};

// The facts of a format. SUB weights share a sub-scale; codes lie in LOWEST..HIGHEST. A macro,
// since Metal has no derived classes.
#define GS_FACTS(SIZE, BYTES, SUB, LOWEST, HIGHEST, HAS_MIN) \
    enum : int { size = SIZE, bytes = BYTES, sub = SUB, lowest = LOWEST, highest = HIGHEST, has_min = HAS_MIN };

// A codebook is aligned to 16 bytes, whatever the format's own alignment.
GS_FN unsigned codebook_word(Codebook codebook, int index) { return ((GS_GLOBAL const unsigned*)codebook)[index]; }

GS_FN unsigned load16(Bytes p) { return p[0] | unsigned(p[1]) << 8; }
GS_FN float load_half(Bytes p) { return half_to_float(load16(p)); }

// Field `index` of a run of 4-bit fields, low nibble first.
GS_FN int nibble(Bytes p, int index) { return p[index / 2] >> (index % 2 * 4) & 15; }

GS_FN unsigned each_byte(unsigned value) { return value * 0x01010101u; }

// Words that are aligned as their block is, so that a backend may load several at once.
#ifndef GS_WIDE_RUNS
template <int Count>
GS_FN void load_run(Bytes p, GS_LOCAL unsigned* words) {
    for (int i = 0; i < Count; i++) words[i] = load32(p + 4 * i);
}
#endif

// The field at `shift` of each of the four bytes of word `index`.
GS_FN unsigned plane(Bytes p, int index, int shift, unsigned mask) { return load32(p + 4 * index) >> shift & each_byte(mask); }

// Bits 4 * index and up, one in each byte.
GS_FN unsigned spread_bits(unsigned bits, int index) { return (bits >> (4 * index) & 15) * 0x00204081u & each_byte(1); }

// Subtracts from each byte; both are below 128.
GS_FN unsigned less(unsigned word, unsigned amount) { return (word + each_byte(128 - amount)) ^ each_byte(128); }

// Word `index` of 32 codes whose first 16 are the low nibbles of 16 bytes, and the rest the high ones.
GS_FN unsigned split_nibbles(Bytes p, int index) { return plane(p, index % 4, index / 4 * 4, 15); }

GS_FN void set_scales(GS_LOCAL Group& out, float d, int first = 1, int second = 1) {
    out.d = d;
    out.scale[0] = first;
    out.scale[1] = second;
    out.dmin = 0;
    out.min[0] = out.min[1] = 0;
}

GS_FN void set_mins(GS_LOCAL Group& out, float dmin, int first = 1, int second = 1) {
    out.dmin = dmin;
    out.min[0] = first;
    out.min[1] = second;
}

template <class F>
GS_FN float weight_of(GS_LOCAL const Group& group, int i) {
    float value = group.d * float(group.scale[i / 16]) * float(group.code[i]);
    return F::has_min != 0 ? value - group.dmin * float(group.min[i / 16]) : value;
}
