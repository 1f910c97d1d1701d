// What the kernel bodies need, on Metal. A warp is a SIMD-group, which has 32 threads on Apple GPUs.
// Arguments take buffer indices in their order, which is how torch binds them.
#include <metal_stdlib>

#define GS_FN inline __attribute__((always_inline))
#define GS_GLOBAL device
#define GS_LOCAL thread
#define GS_SHARED threadgroup
#define UNROLL _Pragma("clang loop unroll(full)")
#define KEEP_ROLLED _Pragma("clang loop unroll(disable)")

#define KERNEL(name, ...) \
    [[max_total_threads_per_threadgroup(THREADS)]] kernel void name( \
        __VA_ARGS__, uint3 block_position [[threadgroup_position_in_grid]], uint thread_index [[thread_index_in_threadgroup]])
#define IN(Type) device const Type*
#define OUT(Type) device Type*
#define INT constant int&
#define REAL constant float&
#define THREAD int(thread_index)
#define BLOCK_X int(block_position.x)
#define BLOCK_Y int(block_position.y)
#define BLOCK_Z int(block_position.z)

#define SHARED_MEMORY(Type, name) \
    static_assert(sizeof(Type) <= SHARED_BYTES, "the launcher must ask for more"); \
    threadgroup Type name

typedef long Offset;
typedef unsigned short Half;

GS_FN float as_float(int x) { return as_type<float>(x); }
GS_FN int as_int(float x) { return as_type<int>(x); }
GS_FN float fused(float a, float b, float c) { return metal::fma(a, b, c); }
GS_FN float vsqrt(float x) { return metal::precise::sqrt(x); }
GS_FN float two_to(float x) { return metal::exp2(x); }
GS_FN int nearest_even(float x) { return int(metal::rint(x)); }

GS_FN void barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }
GS_FN void warp_barrier() { metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup); }
GS_FN bool any_lane(bool holds) { return metal::simd_any(holds); }
GS_FN int shuffle(int x, int from_lane) { return metal::simd_shuffle(x, ushort(from_lane)); }

template <int Alignment>
GS_FN device const unsigned char* aligned(device const unsigned char* p) { return p; }

template <class Words>
GS_FN Words load_whole(device const Words* p) { return *p; }

GS_FN float half_to_float(unsigned bits) { return float(as_type<half>(Half(bits))); }
GS_FN unsigned float_to_half(float value) { return as_type<Half>(half(value)); }
GS_FN unsigned two_halves(float low, float high) { return float_to_half(low) | float_to_half(high) << 16; }

// Adds the products of four pairs of signed bytes.
GS_FN int dot4(unsigned a, unsigned b, int sum) {
    const char4 p = as_type<char4>(a), q = as_type<char4>(b);
    return sum + p.x * q.x + p.y * q.y + p.z * q.z + p.w * q.w;
}

GS_FN void start_copy(threadgroup Half* to, device const unsigned char* from) {
    *(threadgroup uint4*)to = *(device const uint4*)from;
}
GS_FN void finish_copies() {}

#include "cells.h"
#include "metal_tiles.h"
#include "opaque_tiles.h"
