// CUDA's built-ins, and the PTX instructions that compiling.py makes calls of. A call has the
// instruction's full name, and its operands in the order in which the instruction lists them.
#include "emulator.h"

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes)
#define __launch_bounds__(threads)
#define __builtin_assume_aligned(p, alignment) (emulator::touch(p, 1, alignment, false), p)
#define threadIdx (uint3{emulator::thread_index(), 0, 0})
#define blockIdx (emulator::block_index())

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float __fsqrt_rn(float x) { return __builtin_sqrtf(x); }
extern "C" __attribute__((visibility("default"))) float exp2f(float);
inline int __float2int_rn(float x) { return x == x ? int(__builtin_rintf(x)) : 0; }

template <class T> T __ldg(const T* p) { return emulator::touch(p, sizeof(T), sizeof(T), false), *p; }

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (((unsigned long long)b << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

inline void require_all_lanes(unsigned mask) {
    if (mask != 0xffffffffu) emulator::fail("only whole warps are emulated");
}
inline void __syncthreads() { emulator::barrier(); }
inline void __syncwarp() { emulator::warp_barrier(); }
inline bool __any_sync(unsigned mask, bool holds) { return require_all_lanes(mask), emulator::any_lane(holds); }
inline int __shfl_sync(unsigned mask, int x, int lane) { return require_all_lanes(mask), emulator::shuffle(x, lane); }
inline long __cvta_generic_to_shared(const void* p) { return (const char*)p - (const char*)emulator::shared_memory(); }

#pragma GCC visibility push(default)
namespace ptx {

// `d` is the result, and the others are as the PTX manual names them.
void load_matrices(unsigned* d, unsigned address, bool transposed);
void multiply(float* d, const unsigned* a, const unsigned* b, int depth);

}  // namespace ptx
#pragma GCC visibility pop

namespace ptx {

inline void cvt_f32_f16(float& d, unsigned short a) { d = emulator::half_value(a); }
inline void cvt_rn_f16_f32(unsigned short& d, float a) { d = emulator::half_bits(a); }
struct TwoHalves { unsigned short low, high; };
inline void mov_b32(unsigned& d, TwoHalves a) { d = unsigned(a.high) << 16 | a.low; }
inline void cvt_rn_f16x2_f32(unsigned& d, float a, float b) { d = unsigned(emulator::half_bits(a)) << 16 | emulator::half_bits(b); }

inline void dp4a_s32_s32(int& d, unsigned a, unsigned b, int c) {
    for (int i = 0; i < 32; i += 8) c += (signed char)(a >> i) * (signed char)(b >> i);
    d = c;
}

inline void cp_async_cg_shared_global(unsigned to, const void* from, int bytes) {
    emulator::start_copy((char*)emulator::shared_memory() + to, from, bytes);
}
inline void cp_async_wait_all() { emulator::finish_copies(); }

// A vector operand arrives as a braced list: of addresses if it is written, or else of values.
template <class T, int N>
inline void scatter(T* const (&to)[N], const T* from) {
    for (int i = 0; i < N; i++) *to[i] = from[i];
}

#define LDMATRIX(name, transposed) \
    inline void name(unsigned* const (&d)[4], unsigned address) { \
        unsigned result[4]; \
        load_matrices(result, address, transposed), scatter(d, result); \
    }
LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_shared_b16, false)
LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16, true)

#define MMA(depth) \
    inline void mma_sync_aligned_m16n8k##depth##_row_col_f32_f16_f16_f32( \
        float* const (&d)[4], const unsigned (&a)[depth / 4], const unsigned (&b)[depth / 8], const float (&c)[4]) { \
        float result[4] = {c[0], c[1], c[2], c[3]}; \
        multiply(result, a, b, depth), scatter(d, result); \
    }
MMA(8)
MMA(16)

// A fragment of B remembers how it was loaded, which the mma instruction must repeat.
#define WMMA_LOAD(name, Type, bytes, transposed) \
    inline void wmma_load_##name(Type* const (&d)[8], const void* p, int stride) { \
        Type result[8] = {0, 0, 0, 0, 0, 0, 0, transposed}; \
        emulator::move_opaque(result, p, stride, 16, bytes, transposed, false, 32), scatter(d, result); \
    }
WMMA_LOAD(a_sync_aligned_row_m16n16k16_f16, unsigned, 2, false)
WMMA_LOAD(b_sync_aligned_row_m16n16k16_f16, unsigned, 2, false)
WMMA_LOAD(b_sync_aligned_col_m16n16k16_f16, unsigned, 2, true)
WMMA_LOAD(c_sync_aligned_row_m16n16k16_f32, float, 4, false)

inline void wmma_store_d_sync_aligned_row_m16n16k16_f32(float* p, const float (&d)[8], int stride) {
    emulator::move_opaque((void*)d, p, stride, 16, 4, false, true, 32);
}

#define WMMA(layout, transposed) \
    inline void wmma_mma_sync_aligned_row_##layout##_m16n16k16_f32_f32( \
        float* const (&d)[8], const unsigned (&a)[8], const unsigned (&b)[8], const float (&c)[8]) { \
        float result[8]; \
        if (b[7] != transposed) emulator::fail("wmma.mma names another layout than its fragment has"); \
        emulator::multiply_opaque(result, a, b, c, 16), scatter(d, result); \
    }
WMMA(row, 0)
WMMA(col, 1)

}  // namespace ptx
