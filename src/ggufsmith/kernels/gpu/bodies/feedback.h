// Each thread rounds a span of one row with error feedback. values is [matrices, places, rows], and each matrix has
// tables of its own.
#include "lane.h"
#include "../../encoders/feedback.h"

KERNEL(feedback, OUT(float) values, IN(signed char) book, IN(short) search, IN(int) column, IN(float) importance, IN(float) push,
       OUT(unsigned char) out, INT places, INT rows) {
    const int row = BLOCK_X * THREADS + THREAD, blocks = places / TYPE::size;
    if (row >= rows) return;
    const Offset matrix = BLOCK_Y;
    values += matrix * places * rows, out += matrix * rows * blocks * TYPE::bytes;
    column += matrix * places, importance += matrix * places, push += matrix * places * places;
    const EncoderOf<TYPE> encoder(Tables{book, search});
    vf t[256];
    vi bytes[TYPE::bytes];
    for (int place = 0; place < places; place++) t[place] = values[Offset(place) * rows + row];
    for (int block = blocks - 1; block >= 0; block--) {
        encode_with_feedback<TYPE>(encoder, {column, importance, push, places}, block * TYPE::size, t, bytes);
        for (int i = 0; i < TYPE::bytes; i++) out[(Offset(row) * blocks + block) * TYPE::bytes + i] = (unsigned char)bytes[i];
    }
    for (int place = 0; place < places; place++) values[Offset(place) * rows + row] = t[place];
}
