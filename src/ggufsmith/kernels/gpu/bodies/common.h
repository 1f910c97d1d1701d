// Arithmetic and reductions for every kernel. The files of this folder are compiled after a
// backend's prelude, with the launcher's constants defined in capitals.

#define WARPS (THREADS / 32)
#define LANE (THREAD % 32)
#define WARP (THREAD / 32)
#define LOG2_E 1.44269504f

GS_FN int vmin(int a, int b) { return a < b ? a : b; }
GS_FN int vmax(int a, int b) { return a > b ? a : b; }
GS_FN float vmin(float a, float b) { return a < b ? a : b; }
GS_FN float vmax(float a, float b) { return a > b ? a : b; }
GS_FN int cdiv(int total, int size) { return (total + size - 1) / size; }

// Magnitudes compare as integers, with infinity and NaN above every finite value.
GS_FN float larger_size(float a, float b) { return as_float(vmax(as_int(a) & 0x7fffffff, as_int(b) & 0x7fffffff)); }

struct Total { static GS_FN float of(float a, float b) { return a + b; } };
struct Highest { static GS_FN float of(float a, float b) { return vmax(a, b); } };
struct Amax { static GS_FN float of(float a, float b) { return larger_size(a, b); } };

GS_FN float shuffle(float x, int from_lane) { return as_float(shuffle(as_int(x), from_lane)); }

// Over each run of `Width` lanes. All of them get the result.
template <class Join, int Width>
GS_FN float across_lanes(float x, int lane) {
    UNROLL for (int step = 1; step < Width; step *= 2) x = Join::of(x, shuffle(x, lane ^ step));
    return x;
}

struct Partials { float of_warp[WARPS]; };

template <class Join>
GS_FN float across_block(float x, GS_SHARED Partials& partials, int index) {
    x = across_lanes<Join, 32>(x, index % 32);
    if (index % 32 == 0) partials.of_warp[index / 32] = x;
    barrier();
    x = partials.of_warp[0];
    for (int warp = 1; warp < WARPS; warp++) x = Join::of(x, partials.of_warp[warp]);
    barrier();
    return x;
}

GS_FN void store_words(GS_SHARED Half* to, unsigned a, unsigned b, unsigned c, unsigned d) {
    const uint4 words = {a, b, c, d};
    *(GS_SHARED uint4*)to = words;
}
