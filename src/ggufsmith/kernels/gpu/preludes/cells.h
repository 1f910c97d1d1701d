// A warp multiplies tiles of 16 by 16: Sums += Left * Right. Each backend defines
//   load_left, load_right   from halves in shared memory. A Right<false> is stored [column][depth],
//                           and a Right<true> [depth][column].
//   clear, multiply         on Sums
//   read_cells, make_left   between a tile and its cells, of which each lane owns eight
//   scale_rows              multiplies a lane's two rows of Sums
// Every lane of the warp must make each call.

GS_FN int cell_side(int i) { return i / 2 % 2; }  // which of the lane's two rows
GS_FN int cell_row(int lane, int i) { return lane / 4 + 8 * cell_side(i); }
GS_FN int cell_column(int lane, int i) { return lane % 4 * 2 + i % 2 + i / 4 * 8; }
