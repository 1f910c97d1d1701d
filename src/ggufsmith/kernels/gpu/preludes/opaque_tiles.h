// Where a tile's layout among the lanes is not documented, its cells pass through the warp's own
// scratch memory. The backend defines load_sums and store_sums, on 256 floats in rows.

struct Scratch { float cell[256]; };

GS_FN int cell_index(int lane, int i) { return 16 * cell_row(lane, i) + cell_column(lane, i); }

GS_FN void read_cells(GS_LOCAL const Sums& c, GS_LOCAL float* cells, GS_SHARED Scratch& scratch, int lane) {
    store_sums(c, scratch.cell);
    warp_barrier();
    UNROLL for (int i = 0; i < 8; i++) cells[i] = scratch.cell[cell_index(lane, i)];
    warp_barrier();
}

GS_FN void make_left(GS_LOCAL Left& a, GS_LOCAL const float* cells, GS_SHARED Scratch& scratch, int lane) {
    GS_SHARED unsigned* pairs = (GS_SHARED unsigned*)scratch.cell;
    UNROLL for (int i = 0; i < 8; i += 2) pairs[cell_index(lane, i) / 2] = two_halves(cells[i], cells[i + 1]);
    warp_barrier();
    load_left(a, (GS_SHARED const Half*)pairs, 16, lane);
    warp_barrier();
}

GS_FN void scale_rows(GS_LOCAL Sums& c, GS_LOCAL const float* factors, GS_SHARED Scratch& scratch, int lane) {
    store_sums(c, scratch.cell);
    warp_barrier();
    UNROLL for (int i = 0; i < 8; i++) scratch.cell[cell_index(lane, i)] *= factors[cell_side(i)];
    warp_barrier();
    load_sums(c, scratch.cell);
    warp_barrier();
}
