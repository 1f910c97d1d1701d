// Flash attention. `AttentionParams` in kernels/operands.py describes the options.
//
// The queries that share a KV head are counted by token and then by head, so keys and values are
// loaded once for the whole group. A warp keeps STRIPS strips of 16 queries in registers. Keys and
// values stream through two panels: one is multiplied while the other fills. The grid is
//   x  sequence, KV head, and which PANEL columns of the result
//   y  block of queries, the longest first
//   z  KV split. With several, merge.h joins the results by their `softmax_stats`.
// Scores count in powers of two.
#include "panels.h"

#define QUERIES (WARPS * STRIPS * 16)
#define KEY_TILES (KEYS / 16)
#define DEPTH_TILES ((KEY_SIZE + 15) / 16)
#define KEY_PANELS ((KEY_SIZE + PANEL - 1) / PANEL)
#define VALUE_TILES (((VALUE_SIZE < PANEL ? VALUE_SIZE : PANEL) + 15) / 16)
#define PARTS ((VALUE_SIZE + PANEL - 1) / PANEL)
#define LOWEST -1e37f
#define HIDDEN -2e37f

struct alignas(32) Shared {
    Half panel[2][KEYS * STRIDE];
    Scratch scratch[WARPS];
};

// One of a lane's queries, and its softmax so far. Four lanes share a query and its `total`.
struct Query {
    int token, head;
    float top, total;
};

GS_FN float hyperbolic_tangent(float x) { return 1 - 2 / (two_to(vmin(2 * LOG2_E * x, 64.0f)) + 1); }

// `visible` marks the tiles that a mask does not hide entirely.
GS_FN int next_tile(int tile, int end, Bytes visible, bool masked) {
    while (masked && tile < end && !visible[tile]) tile++;
    return tile;
}

// Turns a strip's scores into weights, and fades what was summed under a lower maximum.
GS_FN void update_softmax(GS_LOCAL float* scores, GS_LOCAL Query* query, GS_LOCAL Sums* mixed, GS_SHARED Scratch& scratch, int lane) {
    float top[2] = {query[0].top, query[1].top}, fade[2];
    UNROLL for (int i = 0; i < 8 * KEY_TILES; i++) top[cell_side(i)] = vmax(top[cell_side(i)], scores[i]);
    UNROLL for (int side = 0; side < 2; side++) {
        top[side] = across_lanes<Highest, 4>(top[side], lane);
        fade[side] = two_to(query[side].top - top[side]);
        query[side].top = top[side];
        query[side].total *= fade[side];
    }
    UNROLL for (int i = 0; i < 8 * KEY_TILES; i++) {
        scores[i] = two_to(scores[i] - top[cell_side(i)]);
        query[cell_side(i)].total += scores[i];
    }
    if (any_lane(fade[0] != 1 || fade[1] != 1)) {
        UNROLL for (int v = 0; v < VALUE_TILES; v++) scale_rows(mixed[v], fade, scratch, lane);
    }
}

// A query sees the keys from `window` - 1 behind it to `ahead` - 1 in front. `masks` is 0, 1 or the
// number of sequences. The mask, `softcap` and `slopes` need EXTRAS. If `scattered`, each sequence has
// its own slot and start, and one whose start is -1 sees no key.
KERNEL(attention, IN(float) queries, IN(unsigned char) keys, IN(unsigned char) values, IN(float) mask,
       IN(unsigned char) visible_tiles, IN(float) slopes, IN(float) sinks, IN(Offset) slots, IN(Offset) starts, OUT(float) out,
       OUT(float) softmax_stats, INT sequences, INT tokens, INT heads, INT kv_heads, INT capacity, INT common_start, INT scattered,
       INT window, INT ahead, INT masks, INT sloped, INT has_sinks, INT kv_splits, REAL scale, REAL softcap) {
    SHARED_MEMORY(Shared, shared);
    GS_SHARED Scratch& scratch = shared.scratch[WARP];
    const int part = BLOCK_X % PARTS, sequence = BLOCK_X / PARTS / kv_heads, kv_head = BLOCK_X / PARTS % kv_heads;
    const int start = scattered ? int(starts[sequence]) : common_start;
    const Offset first_cell = ((scattered ? slots[sequence] : Offset(sequence)) * kv_heads + kv_head) * capacity;
    const int group = heads / kv_heads, count = tokens * group, length = start + tokens;
    const int blocks = cdiv(count, QUERIES), block = blocks - 1 - BLOCK_Y, first_query = block * QUERIES + WARP * STRIPS * 16;
    const int earliest = start + block * QUERIES / group, latest = start + (vmin(count, (block + 1) * QUERIES) - 1) / group;
    const int my_mask = masks > 1 ? sequence : 0;
    const bool masked = EXTRAS && masks > 0;
    Bytes my_keys = keys + first_cell * row_bytes(KEY_SIZE), my_values = values + first_cell * row_bytes(VALUE_SIZE);
    Bytes visible = visible_tiles + (Offset(my_mask) * blocks + block) * cdiv(length, KEYS);

    const int oldest = vmax(earliest - window + 1, 0) / KEYS, newest = cdiv(vmin(latest + ahead, length), KEYS);
    const int split_tiles = cdiv(newest - oldest, kv_splits), end = vmin(oldest + (BLOCK_Z + 1) * split_tiles, newest);
    int tile = next_tile(oldest + BLOCK_Z * split_tiles, end, visible, masked), slot = 0;
    if (tile < end) load_panel<KEY_SIZE>(shared.panel[0], my_keys, tile * KEYS, length - 1, 0, THREAD);

    Query query[STRIPS][2];
    Left q[STRIPS][DEPTH_TILES];
    Sums mixed[STRIPS][VALUE_TILES];
    UNROLL for (int s = 0; s < STRIPS; s++) {
        GS_GLOBAL const float* row[2];
        UNROLL for (int side = 0; side < 2; side++) {
            const int index = vmin(first_query + 16 * s + cell_row(LANE, 2 * side), count - 1);
            const bool sunk = has_sinks && BLOCK_Z == 0;
            GS_LOCAL Query& mine = query[s][side];
            mine.token = index / group, mine.head = kv_head * group + index % group;
            mine.top = sunk ? vmax(sinks[mine.head] * LOG2_E, LOWEST) : LOWEST;
            mine.total = sunk && LANE % 4 == 0 ? 1.0f : 0.0f;
            row[side] = queries + ((Offset(sequence) * tokens + mine.token) * heads + mine.head) * KEY_SIZE;
        }
        UNROLL for (int k = 0; k < DEPTH_TILES; k++) {
            float cells[8];
            UNROLL for (int i = 0; i < 8; i++) {
                const int column = 16 * k + cell_column(LANE, i);
                cells[i] = KEY_SIZE % 16 == 0 || column < KEY_SIZE ? row[cell_side(i)][column] : 0.0f;
            }
            make_left(q[s][k], cells, scratch, LANE);
        }
        UNROLL for (int v = 0; v < VALUE_TILES; v++) clear(mixed[s][v]);
    }

    while (tile < end) {
        const int first_key = tile * KEYS;
        Sums products[STRIPS][KEY_TILES];
        UNROLL for (int i = 0; i < STRIPS * KEY_TILES; i++) clear(products[i / KEY_TILES][i % KEY_TILES]);
        UNROLL for (int p = 0; p < KEY_PANELS; p++, slot ^= 1) {
            finish_copies();
            barrier();
            if (p + 1 < KEY_PANELS) load_panel<KEY_SIZE>(shared.panel[slot ^ 1], my_keys, first_key, length - 1, (p + 1) * PANEL, THREAD);
            else load_panel<VALUE_SIZE>(shared.panel[slot ^ 1], my_values, first_key, length - 1, part * PANEL, THREAD);
            UNROLL for (int k = 0; k < PANEL / 16; k++) {
                if (p * PANEL / 16 + k >= DEPTH_TILES) break;
                UNROLL for (int j = 0; j < KEY_TILES; j++) {
                    Right<false> right;
                    load_right(right, shared.panel[slot] + 16 * (j * STRIDE + k), STRIDE, LANE);
                    UNROLL for (int s = 0; s < STRIPS; s++) multiply(products[s][j], q[s][p * PANEL / 16 + k], right);
                }
            }
        }

        const bool all_seen = first_key + KEYS <= vmin(earliest + ahead, length) && first_key > latest - window;
        Left weights[STRIPS][KEY_TILES];
        UNROLL for (int s = 0; s < STRIPS; s++) {
            float scores[8 * KEY_TILES];
            UNROLL for (int j = 0; j < KEY_TILES; j++) read_cells(products[s][j], scores + 8 * j, scratch, LANE);
            if (!EXTRAS && all_seen) {
                UNROLL for (int i = 0; i < 8 * KEY_TILES; i++) scores[i] *= scale * LOG2_E;
            } else {
                UNROLL for (int i = 0; i < 8 * KEY_TILES; i++) {
                    GS_LOCAL const Query& mine = query[s][cell_side(i)];
                    const int key = first_key + cell_column(LANE, i), distance = start + mine.token - key;
                    float score = scores[i] * scale;
                    if (EXTRAS && softcap != 0) score = softcap * hyperbolic_tangent(score / softcap);
                    if (EXTRAS && sloped) score -= slopes[mine.head] * float(distance < 0 ? -distance : distance);
                    if (masked) score += mask[(Offset(my_mask) * tokens + mine.token) * length + vmin(key, length - 1)];
                    scores[i] = key < length && distance < window && distance > -ahead ? score * LOG2_E : HIDDEN;
                }
            }
            update_softmax(scores, query[s], mixed[s], scratch, LANE);
            UNROLL for (int j = 0; j < KEY_TILES; j++) make_left(weights[s][j], scores + 8 * j, scratch, LANE);
        }

        tile = next_tile(tile + 1, end, visible, masked);
        finish_copies();
        barrier();
        if (tile < end) load_panel<KEY_SIZE>(shared.panel[slot ^ 1], my_keys, tile * KEYS, length - 1, 0, THREAD);
        UNROLL for (int j = 0; j < KEY_TILES; j++)
            UNROLL for (int v = 0; v < VALUE_TILES; v++) {
                Right<true> right;
                load_right(right, shared.panel[slot] + 16 * (j * STRIDE + v), STRIDE, LANE);
                UNROLL for (int s = 0; s < STRIPS; s++) multiply(mixed[s][v], weights[s][j], right);
            }
        slot ^= 1;
    }

    UNROLL for (int s = 0; s < STRIPS; s++) {
        Offset row[2];
        bool real[2];
        float inverse[2];
        UNROLL for (int side = 0; side < 2; side++) {
            GS_LOCAL const Query& mine = query[s][side];
            const float total = across_lanes<Total, 4>(mine.total, LANE);
            real[side] = first_query + 16 * s + cell_row(LANE, 2 * side) < count;
            row[side] = ((Offset(BLOCK_Z) * sequences + sequence) * tokens + mine.token) * heads + mine.head;
            inverse[side] = total == 0 ? 0.0f : 1 / total;
            if (kv_splits > 1 && real[side] && part == 0 && LANE % 4 == 0) softmax_stats[2 * row[side]] = mine.top, softmax_stats[2 * row[side] + 1] = total;
        }
        UNROLL for (int v = 0; v < VALUE_TILES; v++) {
            float cells[8];
            read_cells(mixed[s][v], cells, scratch, LANE);
            UNROLL for (int i = 0; i < 8; i++) {
                const int side = cell_side(i), column = part * PANEL + 16 * v + cell_column(LANE, i);
                if (real[side] && column < VALUE_SIZE) out[row[side] * VALUE_SIZE + column] = cells[i] * inverse[side];
            }
        }
    }
}
