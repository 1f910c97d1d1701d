// What every block format unpacks to. The files of this folder are header-free C++14, so that any
// backend can compile them. A backend defines GS_FN (how a function is inlined), GS_GLOBAL and
// GS_LOCAL (address spaces of buffers and of locals) and `float half_to_float(unsigned)`.

typedef GS_GLOBAL const unsigned char* Bytes;
typedef GS_GLOBAL const signed char* Codebook;

// 32 consecutive weights. Weight i is (d * scale[i / 16]) * code[i] - dmin * min[i / 16].
struct Group {
    signed char code[32];
    float d, dmin;
    int scale[2], min[2];
};

// The facts of a format. `Sub` weights share a sub-scale; codes lie in Lowest..Highest.
template <int Size, int Length, int Sub, int Lowest, int Highest, bool HasMin = false>
struct Format {
    enum : int {
        size = Size,
        bytes = Length,
        sub = Sub,
        lowest = Lowest,
        highest = Highest,
        has_min = HasMin,
    };
};

// Blocks are aligned to two bytes at best, so wider fields are put together from bytes.
GS_FN unsigned load16(Bytes p) { return p[0] | unsigned(p[1]) << 8; }
GS_FN unsigned load32(Bytes p) { return load16(p) | load16(p + 2) << 16; }
GS_FN float load_half(Bytes p) { return half_to_float(load16(p)); }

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

// Field `index` of a run of 4-bit fields, low nibble first.
GS_FN int nibble(Bytes p, int index) { return p[index / 2] >> (index % 2 * 4) & 15; }

// 16 bytes that hold codes 0..15 in their low nibbles and 16..31 in their high ones.
GS_FN void split_nibbles(Bytes p, int offset, GS_LOCAL Group& out) {
    for (int i = 0; i < 16; i++) out.code[i] = (p[i] & 15) + offset;
    for (int i = 0; i < 16; i++) out.code[i + 16] = (p[i] >> 4) + offset;
}

template <class F>
GS_FN float weight_of(GS_LOCAL const Group& group, int i) {
    float value = group.d * float(group.scale[i / 16]) * float(group.code[i]);
    return F::has_min != 0 ? value - group.dmin * float(group.min[i / 16]) : value;
}
