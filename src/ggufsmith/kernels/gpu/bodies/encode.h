// A warp rounds BLOCKS blocks to nearest, in the steps of encode_block.
#include "warp_block.h"

struct Shared { SharedBlock blocks[BLOCKS]; };

template <class E>
GS_FN void assign_all(const E& encoder, SharedBlock& block) {
    float rounded[GROUP];
    KEEP_ROLLED for (int column = GROUP > 1 ? 0 : LANE; column < TYPE::size; column += GROUP > 1 ? GROUP : 32) {
        const float* x = block.x + cell_of(column);
        if constexpr (E::group > 1) assign_group(encoder, x, column, block, rounded);
        else encoder.assign(x, nullptr, column, block.state, rounded);
    }
}

KERNEL(encode, IN(float) values, IN(signed char) codebook, IN(int) search, IN(float) importance, OUT(unsigned char) out,
       INT all_blocks, INT columns, INT weighted) {
    SHARED_MEMORY(Shared, shared);
    SharedBlock* blocks = shared.blocks;
    const int first = BLOCK_X * BLOCKS, count = vmin(BLOCKS, all_blocks - first);
    const Encoder encoder(Tables{codebook, search});
    KEEP_ROLLED for (int b = 0; b < count; b++) {
        const int first_column = (first + b) % (columns / TYPE::size) * TYPE::size;
        Values mine;
        UNROLL for (int c = 0; c < CHUNKS; c++) {
            const int column = mine.column[c] = 32 * c + LANE;
            mine.x[c] = bounded(values[Offset(first + b) * TYPE::size + column]);
            mine.importance[c] = weighted ? importance[first_column + column] : 0.0f;
        }
        weigh_block(mine, blocks[b]);
    }
    EACH_SUB_BLOCK(i, count) fit_ideal(encoder, i % State::subs, blocks[i / State::subs]);
    barrier();
    if (LANE < count) encoder.fit_scale(blocks[LANE].state);
    barrier();
    EACH_SUB_BLOCK(i, count) fit_sub<false>(encoder, i % State::subs, blocks[i / State::subs]);
    barrier();
    KEEP_ROLLED for (int b = 0; b < count; b++) assign_all(encoder, blocks[b]);
    barrier();
    if (LANE < count) pack(TYPE(), blocks[LANE].state, blocks[LANE].bytes);
    barrier();
    for (int i = LANE; i < count * TYPE::bytes; i += 32)
        out[Offset(first) * TYPE::bytes + i] = (unsigned char)blocks[i / TYPE::bytes].bytes[i % TYPE::bytes];
}
