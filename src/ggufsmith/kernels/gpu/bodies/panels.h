// Brings a KV cache into shared memory as halves, a panel of KEYS rows and PANEL columns at a time.
#include "stored.h"

#define STRIDE (PANEL + PADDING)
#define UNIT (QUANTIZED ? 32 : 8)  // the values that a thread moves at once

#if !QUANTIZED
template <int Size>
GS_FN unsigned two_cached(Bytes row, int column) {
    float values[2];
    UNROLL for (int i = 0; i < 2; i++)
        values[i] = column + i >= Size ? 0.0f
                    : TYPE == F32      ? ((GS_GLOBAL const float*)row)[column + i]
                                       : half_to_float(((GS_GLOBAL const Half*)row)[column + i]);
    return two_halves(values[0], values[1]);
}
#endif

// Columns past `Size` are zero. Rows past `last_key` repeat it, since later cells may hold anything.
template <int Size>
GS_FN void load_panel(GS_SHARED Half* panel, Bytes cache, int first_key, int last_key, int first_column, int index) {
    const int across = PANEL / UNIT;
    KEEP_ROLLED for (int start = 0; start < KEYS * across; start += THREADS) {  // or its addresses take the registers
        const int unit = start + index, column = first_column + unit % across * UNIT;
        if (KEYS * across % THREADS != 0 && unit >= KEYS * across) break;
        GS_SHARED Half* to = panel + unit / across * STRIDE + unit % across * UNIT;
        Bytes row = cache + Offset(vmin(first_key + unit / across, last_key)) * row_bytes(Size);
        if (Size % PANEL != 0 && column >= Size) {
            UNROLL for (int i = 0; i < UNIT; i += 8) store_words(to + i, 0, 0, 0, 0);
            continue;
        }
#if QUANTIZED
        Held held;
        fetch(row, column / 32, nullptr, held);
        store_halves(to, held);
#else
        if (TYPE == F16 && Size % 8 == 0) start_copy(to, row + 2 * column);
        else store_words(to, two_cached<Size>(row, column), two_cached<Size>(row, column + 2),
                         two_cached<Size>(row, column + 4), two_cached<Size>(row, column + 6));
#endif
    }
}
