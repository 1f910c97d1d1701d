// Each thread rounds one block.
#include "lane.h"
#include "../../encoders/encoders.h"

KERNEL(encode, IN(float) values, IN(signed char) codebook, IN(short) search, IN(float) importance, OUT(unsigned char) out,
       INT blocks, INT columns, INT weighted) {
    const Offset block = Offset(BLOCK_X) * THREADS + THREAD;
    if (block >= blocks) return;
    vf x[TYPE::size], relative[TYPE::size];
    vi bytes[TYPE::bytes];
    for (int i = 0; i < TYPE::size; i++) x[i] = values[block * TYPE::size + i];
    scale_importance(weighted ? importance + block * TYPE::size % columns : nullptr, TYPE::size, relative);
    encode_block<TYPE>(EncoderOf<TYPE>(Tables{codebook, search}), x, relative, bytes);
    for (int i = 0; i < TYPE::bytes; i++) out[block * TYPE::bytes + i] = (unsigned char)bytes[i];
}
