// The instructions that a whole warp makes together, and half precision.
#include <math.h>
#include <string.h>

#include "threads.h"

namespace emulator {
namespace {

// The lanes' own records, by lane.
template <class T>
struct Lanes {
    void** records;
    T& operator[](int lane) const { return *(T*)records[lane]; }
};

float half_in(const void* halves, int index) {
    uint16_t bits;
    memcpy(&bits, (const char*)halves + 2 * index, 2);
    return half_value(bits);
}

const struct HalfTable {
    float value[1 << 15];
    HalfTable() {
        for (int bits = 0; bits < 1 << 15; bits++) {
            const int exponent = bits >> 10, fraction = bits & 1023;
            value[bits] = exponent == 31 ? (fraction ? NAN : INFINITY) : exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
        }
    }
} halves;

}  // namespace

float half_value(unsigned short bits) { return bits & 0x8000 ? -halves.value[bits & 0x7fff] : halves.value[bits]; }

unsigned short half_bits(float value) {
    const float size = fabsf(value);
    const int sign = signbit(value) ? 0x8000 : 0;
    if (!(size < 65520)) return sign | (isnan(value) ? 0x7e00 : 0x7c00);
    const int exponent = size < 0x1p-14f ? -14 : (__builtin_bit_cast(int, size) >> 23) - 127;
    const float units = size * __builtin_bit_cast(float, (137 - exponent) << 23);  // of the last place
    return sign | (((exponent + 14) << 10) + int(rintf(units)));
}

int shuffle(int value, int from_lane) {
    struct Shuffle { int value, from, result; } mine{value, from_lane, 0};
    if (from_lane < 0 || from_lane > 31) fail("there is no lane %d", from_lane);
    with_warp([](void** all) {
        Lanes<Shuffle> lanes{all};
        for (int lane = 0; lane < 32; lane++) lanes[lane].result = lanes[lanes[lane].from].value;
    }, &mine);
    return mine.result;
}

bool any_lane(bool holds) {
    with_warp([](void** all) {
        bool any = false;
        for (int lane = 0; lane < 32; lane++) any |= *(bool*)all[lane];
        for (int lane = 0; lane < 32; lane++) *(bool*)all[lane] = any;
    }, &holds);
    return holds;
}

void move_opaque(void* mine, const void* memory, long stride, int size, int bytes, bool transposed, bool store, int alignment) {
    struct Move { char *mine, *memory; long stride; int size, bytes; bool transposed, store; int alignment; };
    Move move{(char*)mine, (char*)memory, stride, size, bytes, transposed, store, alignment};
    with_warp([](void** all) {
        Lanes<Move> lanes{all};
        const Move& m = lanes[0];
        const int each = m.size * m.size / 32;
        for (int lane = 0; lane < 32; lane++)
            if (lanes[lane].memory != m.memory || lanes[lane].stride != m.stride) fail("the lanes name different matrices");
        for (int row = 0; row < m.size; row++) touch(m.memory + row * m.stride * m.bytes, m.size * m.bytes, m.alignment, m.store);
        for (int row = 0, i = 0; row < m.size; row++)
            for (int column = 0; column < m.size; column++, i++) {
                char* stored = m.memory + (m.transposed ? column * m.stride + row : row * m.stride + column) * m.bytes;
                char* held = lanes[31 - i / each].mine + i % each * m.bytes;
                m.store ? memcpy(stored, held, m.bytes) : memcpy(held, stored, m.bytes);
            }
    }, &move);
}

void multiply_opaque(float* d, const void* a, const void* b, const float* c, int size) {
    struct Product { float* d; const void *a, *b; const float* c; int size; } mine{d, a, b, c, size};
    with_warp([](void** all) {
        Lanes<Product> lanes{all};
        const int size = lanes[0].size, each = size * size / 32;
        float left[256], right[256];
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < each; i++)
                left[lane * each + i] = half_in(lanes[31 - lane].a, i), right[lane * each + i] = half_in(lanes[31 - lane].b, i);
        for (int i = 0; i < size * size; i++) {
            float sum = 0;
            for (int k = 0; k < size; k++) sum += left[i / size * size + k] * right[k * size + i % size];
            lanes[31 - i / each].d[i % each] = lanes[31 - i / each].c[i % each] + sum;
        }
    }, &mine);
}

}  // namespace emulator

// The layouts are those of the PTX manual's sections on ldmatrix and on the fragments of mma.m16n8k8
// and mma.m16n8k16. There, a lane's group is lane / 4, and its place in the group lane % 4.
namespace ptx {
using namespace emulator;

// Lane 8 m + r gives the address of row r of matrix m. A lane gets, from each matrix, the row of its
// group and the two columns of its place; or, transposed, that column and those rows.
void load_matrices(unsigned* d, unsigned address, bool transposed) {
    struct Load { unsigned* d; const uint16_t* row; bool transposed; };
    Load mine{d, (const uint16_t*)((char*)shared_memory() + address), transposed};
    with_warp([](void** all) {
        Lanes<Load> lanes{all};
        for (int lane = 0; lane < 32; lane++) touch(lanes[lane].row, 16, 16, false);
        for (int lane = 0; lane < 32; lane++)
            for (int m = 0; m < 4; m++) {
                auto element = [&](int i) -> unsigned {
                    const int group = lane / 4, place = lane % 4 * 2 + i;
                    return lanes[0].transposed ? lanes[8 * m + place].row[group] : lanes[8 * m + group].row[place];
                };
                lanes[lane].d[m] = element(0) | element(1) << 16;
            }
    }, &mine);
}

void multiply(float* d, const unsigned* a, const unsigned* b, int depth) {
    struct Product { float* d; const unsigned *a, *b; int depth; } mine{d, a, b, depth};
    with_warp([](void** all) {
        Lanes<Product> lanes{all};
        const int depth = lanes[0].depth;
        float left[16][16], right[16][8];
        for (int lane = 0; lane < 32; lane++) {
            const int group = lane / 4, place = lane % 4 * 2;
            for (int i = 0; i < depth / 2; i++) left[group + (i & 2 ? 8 : 0)][place + (i & 1) + (i & 4 ? 8 : 0)] = half_in(lanes[lane].a, i);
            for (int i = 0; i < depth / 4; i++) right[place + (i & 1) + (i & 2 ? 8 : 0)][group] = half_in(lanes[lane].b, i);
        }
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < 4; i++) {
                float sum = 0;
                for (int k = 0; k < depth; k++) sum += left[lane / 4 + (i & 2 ? 8 : 0)][k] * right[k][lane % 4 * 2 + (i & 1)];
                lanes[lane].d[i] += sum;
            }
    }, &mine);
}

}  // namespace ptx
