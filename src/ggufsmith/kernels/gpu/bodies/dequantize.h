// Stored rows as floats, a block for each.
#include "stored.h"

KERNEL(dequantize, IN(unsigned char) weights, IN(signed char) codebook, OUT(float4) out, INT columns) {
    Bytes row = weights + Offset(BLOCK_X) * row_bytes(columns);
    for (int group = THREAD; group < columns / 32; group += THREADS) {
        Held held;
        fetch(row, group, codebook, held);
        UNROLL for (int i = 0; i < 32; i += 4) {
            const float4 values = {value_of(held, i), value_of(held, i + 1), value_of(held, i + 2), value_of(held, i + 3)};
            out[(Offset(BLOCK_X) * columns + group * 32 + i) / 4] = values;
        }
    }
}
