// What the CPU's encoders need, with one lane for each thread. They are C++17 with plain pointers,
// so only CUDA compiles them.
#include "stored.h"

#define GS_APART __device__ __noinline__
#define GS_UNROLL(times) _Pragma("unroll 4")
#define fma fused

typedef float vf;
typedef int vi;
enum : int { LANES = 1 };

struct Tables {
    Codebook codebook;
    const int* search;
};

struct ByteTable {
    Codebook values;
    int bias;
};

GS_FN vf splat(float x) { return x; }
GS_FN vi splat_int(int x) { return x; }
GS_FN vi to_int(vf x) { return int(x); }
GS_FN vf to_float(vi x) { return float(x); }
GS_FN ByteTable byte_table(Codebook values, int bias) { return {values, bias}; }
GS_FN vi look_up(ByteTable table, vi index) { return table.values[index & 15] + table.bias; }
