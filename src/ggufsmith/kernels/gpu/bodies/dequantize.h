// Stored weights as floats or halves. Rows lie end to end, so they are one run of `groups` groups of 32
// values. A thread unpacks one group into shared memory, and the block then writes adjacent words.
#include "stored.h"

#define STRIDE 9  // the words of 16 bytes for a group. An odd number spreads the threads over the banks.

struct alignas(16) Shared { uint4 words[THREADS * STRIDE]; };

GS_FN void fetch_own(Bytes weights, Codebook codebook, int groups, int block, int index, GS_LOCAL Held& held) {
    fetch(weights + Offset(block) * row_bytes(32 * THREADS), vmin(index, groups - block * THREADS - 1), codebook, held);
}

// Each group has `Words` words.
template <int Words>
GS_FN void write_groups(GS_SHARED Shared& shared, GS_GLOBAL uint4* out, int groups, int block, int index) {
    barrier();
    const int count = vmin(THREADS, groups - block * THREADS) * Words;
    for (int i = index; i < count; i += THREADS) out[Offset(block) * THREADS * Words + i] = shared.words[i / Words * STRIDE + i % Words];
}

GS_FN unsigned bits_of(GS_LOCAL const Held& held, int i) { return unsigned(as_int(value_of(held, i))); }

KERNEL(dequantize, IN(unsigned char) weights, IN(signed char) codebook, OUT(uint4) out, INT groups) {
    SHARED_MEMORY(Shared, shared);
    Held held;
    fetch_own(weights, codebook, groups, BLOCK_X, THREAD, held);
    UNROLL for (int i = 0; i < 32; i += 4) {
        const uint4 words = {bits_of(held, i), bits_of(held, i + 1), bits_of(held, i + 2), bits_of(held, i + 3)};
        shared.words[THREAD * STRIDE + i / 4] = words;
    }
    write_groups<8>(shared, out, groups, BLOCK_X, THREAD);
}

KERNEL(dequantize_halves, IN(unsigned char) weights, IN(signed char) codebook, OUT(uint4) out, INT groups) {
    SHARED_MEMORY(Shared, shared);
    Held held;
    fetch_own(weights, codebook, groups, BLOCK_X, THREAD, held);
    UNROLL for (int i = 0; i < 32; i += 8) {
        const uint4 words = {halves_of(held, i), halves_of(held, i + 2), halves_of(held, i + 4), halves_of(held, i + 6)};
        shared.words[THREAD * STRIDE + i / 8] = words;
    }
    write_groups<4>(shared, out, groups, BLOCK_X, THREAD);
}
