// Tiles on compute capability 7.5 and up. The cells are the documented layout of two mma
// accumulators side by side, so they never leave their registers.

struct Left { unsigned pair[4]; };
template <bool ByDepth> struct Right { unsigned pair[4]; };  // depths 0-7 and 8-15 of columns 0-7, then of 8-15
struct Sums { float cell[8]; };
struct Scratch { uint4 unused; };

GS_FN void load_quarters(unsigned* r, const Half* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

GS_FN void load_left(Left& a, const Half* p, int stride, int lane) { load_quarters(a.pair, p + lane % 16 * stride + lane / 16 * 8); }

GS_FN void load_right(Right<false>& b, const Half* p, int stride, int lane) {
    load_quarters(b.pair, p + (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2 * 8);
}

GS_FN void load_right(Right<true>& b, const Half* p, int stride, int lane) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b.pair[0]), "=r"(b.pair[1]), "=r"(b.pair[2]), "=r"(b.pair[3])
                 : "r"(shared_address(p + lane % 16 * stride + lane / 16 * 8)) : "memory");
}

GS_FN void multiply_eight_columns(float* c, const unsigned* a, const unsigned* b) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    UNROLL for (int k = 0; k < 2; k++)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
#endif
}

template <bool ByDepth>
GS_FN void multiply(Sums& c, const Left& a, const Right<ByDepth>& b) {
    multiply_eight_columns(c.cell, a.pair, b.pair);
    multiply_eight_columns(c.cell + 4, a.pair, b.pair + 2);
}

GS_FN void clear(Sums& c) {
    UNROLL for (int i = 0; i < 8; i++) c.cell[i] = 0;
}

GS_FN void read_cells(const Sums& c, float* cells, Scratch&, int) {
    UNROLL for (int i = 0; i < 8; i++) cells[i] = c.cell[i];
}

GS_FN void make_left(Left& a, const float* cells, Scratch&, int) {
    UNROLL for (int i = 0; i < 4; i++) a.pair[i] = two_halves(cells[2 * i], cells[2 * i + 1]);
}

GS_FN void scale_rows(Sums& c, const float* factors, Scratch&, int) {
    UNROLL for (int i = 0; i < 8; i++) c.cell[i] *= factors[cell_side(i)];
}
