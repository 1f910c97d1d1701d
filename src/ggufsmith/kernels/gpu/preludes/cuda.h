// What the kernel bodies need, on CUDA. NVRTC has no headers, so the rest is inline PTX.
// CuPy compiles with subnormal floats flushed to zero.

#define GS_FN __device__ __forceinline__
#define GS_GLOBAL
#define GS_LOCAL
#define GS_SHARED
#define GS_PERMUTES
#define UNROLL _Pragma("unroll")
#define KEEP_ROLLED _Pragma("unroll 1")

#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(THREADS) name(__VA_ARGS__)
#define IN(Type) const Type* __restrict__
#define OUT(Type) Type* __restrict__
#define INT int
#define REAL float
#define THREAD int(threadIdx.x)
#define BLOCK_X int(blockIdx.x)
#define BLOCK_Y int(blockIdx.y)
#define BLOCK_Z int(blockIdx.z)

extern __shared__ __align__(128) uint4 arena[];
#define SHARED_MEMORY(Type, name) \
    static_assert(sizeof(Type) <= SHARED_BYTES, "the launcher must ask for more"); \
    Type& name = *(Type*)arena

typedef long long Offset;
typedef unsigned short Half;

GS_FN float as_float(int x) { return __int_as_float(x); }
GS_FN int as_int(float x) { return __float_as_int(x); }
GS_FN float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
GS_FN float vsqrt(float x) { return __fsqrt_rn(x); }
GS_FN float two_to(float x) { return exp2f(x); }
GS_FN int nearest_even(float x) { return __float2int_rn(x); }
GS_FN unsigned permute(unsigned a, unsigned b, unsigned selector) { return __byte_perm(a, b, selector); }

GS_FN void barrier() { __syncthreads(); }
GS_FN void warp_barrier() { __syncwarp(); }
GS_FN bool any_lane(bool holds) { return __any_sync(0xffffffffu, holds); }
GS_FN int shuffle(int x, int from_lane) { return __shfl_sync(0xffffffffu, x, from_lane); }

template <int Alignment>
GS_FN const unsigned char* aligned(const unsigned char* p) {
    return (const unsigned char*)__builtin_assume_aligned(p, Alignment);
}

// One instruction, which the compiler cannot take apart into words.
template <class Words>
GS_FN Words load_whole(const Words* p) { return __ldg(p); }

GS_FN float half_to_float(unsigned bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(Half(bits)));
    return value;
}

// The bits leave in a 32-bit register. Asked to store the low byte of a 16-bit one, CUDA 13.0's assembler
// converts the half's value to a byte instead.
GS_FN unsigned float_to_half(float value) {
    Half bits;
    unsigned twice;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    asm("mov.b32 %0, {%1, %2};" : "=r"(twice) : "h"(bits), "h"(bits));
    return twice >> 16;
}

GS_FN unsigned two_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    return bits;
#else
    return float_to_half(low) | float_to_half(high) << 16;
#endif
}

// Adds the products of four pairs of signed bytes.
GS_FN int dot4(unsigned a, unsigned b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

GS_FN unsigned shared_address(const void* p) { return unsigned(__cvta_generic_to_shared(p)); }

// A copy may land at any time until its own thread calls finish_copies.
#if __CUDA_ARCH__ >= 800
GS_FN void start_copy(Half* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(shared_address(to)), "l"(from) : "memory");
}
GS_FN void finish_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }
#else
GS_FN void start_copy(Half* to, const void* from) { *(uint4*)to = *(const uint4*)from; }
GS_FN void finish_copies() {}
#endif

#include "cells.h"
#if __CUDA_ARCH__ >= 750
#include "cuda_mma.h"
#else
#include "cuda_wmma.h"
#include "opaque_tiles.h"
#endif
