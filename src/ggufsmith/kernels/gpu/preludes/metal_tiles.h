// Tiles on Metal: four SIMD-group matrices of 8 by 8, row by row.

struct Left { metal::simdgroup_half8x8 part[4]; };
template <bool ByDepth> struct Right { metal::simdgroup_half8x8 part[4]; };
struct Sums { metal::simdgroup_float8x8 part[4]; };

GS_FN int corner(int row, int column, int stride) { return 8 * (row * stride + column); }

GS_FN void load_left(thread Left& a, threadgroup const Half* p, int stride, int) {
    UNROLL for (int i = 0; i < 4; i++)
        metal::simdgroup_load(a.part[i], (threadgroup const half*)p + corner(i / 2, i % 2, stride), ulong(stride));
}

template <bool ByDepth>
GS_FN void load_right(thread Right<ByDepth>& b, threadgroup const Half* p, int stride, int) {
    UNROLL for (int i = 0; i < 4; i++) {
        const int first = ByDepth ? corner(i / 2, i % 2, stride) : corner(i % 2, i / 2, stride);
        metal::simdgroup_load(b.part[i], (threadgroup const half*)p + first, ulong(stride), ulong2(0), !ByDepth);
    }
}

template <bool ByDepth>
GS_FN void multiply(thread Sums& c, thread const Left& a, thread const Right<ByDepth>& b) {
    UNROLL for (int k = 0; k < 2; k++)
        UNROLL for (int i = 0; i < 4; i++)
            metal::simdgroup_multiply_accumulate(c.part[i], a.part[i / 2 * 2 + k], b.part[2 * k + i % 2], c.part[i]);
}

GS_FN void clear(thread Sums& c) {
    UNROLL for (int i = 0; i < 4; i++) c.part[i] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
}

GS_FN void load_sums(thread Sums& c, threadgroup const float* p) {
    UNROLL for (int i = 0; i < 4; i++) metal::simdgroup_load(c.part[i], p + corner(i / 2, i % 2, 16), 16);
}

GS_FN void store_sums(thread const Sums& c, threadgroup float* p) {
    UNROLL for (int i = 0; i < 4; i++) metal::simdgroup_store(c.part[i], p + corner(i / 2, i % 2, 16), 16);
}
