// Vectors as wide as the instruction set allows, and the few operations that need an intrinsic.
// Every one gives the same bits on every set: FMA is used where it is written, and nowhere else.

#define GS_FN inline __attribute__((always_inline))
#define GS_INLINED __attribute__((always_inline))  // for a lambda
#define GS_APART __attribute__((noinline))  // a loop that needs every register for itself
#define GS_GLOBAL
#define GS_LOCAL
#define GS_PRAGMA(text) _Pragma(#text)
#define GS_UNROLL(times) GS_PRAGMA(GCC unroll times)

template <int... I> struct Indices {};
#if defined(GS_AVX512)
constexpr int LANES = 16;
typedef Indices<0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15> AllLanes;
#elif defined(GS_AVX2)
constexpr int LANES = 8;
typedef Indices<0, 1, 2, 3, 4, 5, 6, 7> AllLanes;
#else
constexpr int LANES = 4;
typedef Indices<0, 1, 2, 3> AllLanes;
#endif

typedef float vf __attribute__((vector_size(4 * LANES), may_alias));
typedef int vi __attribute__((vector_size(4 * LANES), may_alias));
typedef short vs __attribute__((vector_size(4 * LANES)));
typedef unsigned vu __attribute__((vector_size(4 * LANES)));
typedef unsigned char vb __attribute__((vector_size(4 * LANES)));
typedef unsigned short vh __attribute__((vector_size(2 * LANES)));

GS_FN vf splat(float x) { return x - vf{}; }
GS_FN vi splat_int(int x) { return x + vi{}; }
GS_FN vi as_int(vf x) { return (vi)x; }
GS_FN vf as_float(vi x) { return (vf)x; }
GS_FN vi to_int(vf x) { return __builtin_convertvector(x, vi); }
GS_FN vf to_float(vi x) { return __builtin_convertvector(x, vf); }
#if defined(GS_AVX512)  // the same meaning, where the compiler would compare and blend
GS_FN vf vmin(vf a, vf b) { return _mm512_min_ps(a, b); }
GS_FN vf vmax(vf a, vf b) { return _mm512_max_ps(a, b); }
#elif defined(GS_AVX2)
GS_FN vf vmin(vf a, vf b) { return _mm256_min_ps(a, b); }
GS_FN vf vmax(vf a, vf b) { return _mm256_max_ps(a, b); }
#else
GS_FN vf vmin(vf a, vf b) { return a < b ? a : b; }
GS_FN vf vmax(vf a, vf b) { return a > b ? a : b; }
#endif
GS_FN vi vmin(vi a, vi b) { return a < b ? a : b; }
GS_FN vi vmax(vi a, vi b) { return a > b ? a : b; }
GS_FN int lane_of(const vi& x, int lane) { return x[lane]; }
GS_FN void set_lane(vi& x, int lane, int value) { x[lane] = value; }
GS_FN int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
GS_FN int64_t cdiv(int64_t total, int64_t size) { return (total + size - 1) / size; }

// Unaligned, and with zeros past `count` elements of four bytes.
template <class V = vf>
GS_FN V load(const void* p, int64_t count = LANES) {
    V x = {};
    if (count >= LANES) __builtin_memcpy(&x, p, sizeof x);
    else __builtin_memcpy(&x, p, 4 * count);
    return x;
}

GS_FN unsigned load32(const void* p) {
    unsigned word;
    __builtin_memcpy(&word, p, 4);
    return word;
}

GS_FN void store(float* p, vf x, int64_t count = LANES) {
    if (count >= LANES) __builtin_memcpy(p, &x, sizeof x);
    else if (count > 0) __builtin_memcpy(p, &x, 4 * count);
}

// a * b + c with one rounding, where no instruction does that. MinGW's fmaf is not exact.
// The product is exact in double precision. Rounding the sum to odd there makes the second rounding harmless:
// Boldo and Melquiond, "Emulation of FMA and correctly rounded sums", 2008.
inline GS_APART vf emulated_fma(vf a, vf b, vf c) {
    typedef double Doubles __attribute__((vector_size(8 * LANES)));
    typedef long long Bits __attribute__((vector_size(8 * LANES)));
    const Doubles product = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);
    const Doubles addend = __builtin_convertvector(c, Doubles);
    const Doubles sum = product + addend;
    const Doubles from_addend = sum - product;
    const Doubles error = (product - (sum - from_addend)) + (addend - from_addend);
    const Doubles outward = error * sum;  // negative if the sum was rounded away from zero, and NaN if it is not finite
    const Bits truncated = (Bits)sum + (Bits)(outward < 0);
    const Bits is_inexact = (Bits)(outward < 0) | (Bits)(outward > 0);
    return __builtin_convertvector((Doubles)(truncated | (is_inexact & 1)), vf);
}

GS_FN vf fma(vf a, vf b, vf c) {
#if defined(GS_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(GS_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return emulated_fma(a, b, c);
#endif
}

GS_FN vf vsqrt(vf x) {
#if defined(GS_AVX512)
    return _mm512_sqrt_ps(x);
#elif defined(GS_AVX2)
    return _mm256_sqrt_ps(x);
#else
    for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
    return x;
#endif
}

GS_FN float half_to_float(unsigned bits) {
#if defined(GS_AVX512) || defined(GS_AVX2)
    return _cvtsh_ss(bits);
#else
    unsigned wide = (bits & 0x7fff) << 13 | ((bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0) | (bits & 0x8000) << 16;
    float value;
    __builtin_memcpy(&value, &wide, 4);
    return value * 0x1p112f;
#endif
}

GS_FN vf halves_to_floats(vh bits) {
#if defined(GS_AVX512)
    return _mm512_cvtph_ps((__m256i)bits);
#elif defined(GS_AVX2)
    return _mm256_cvtph_ps((__m128i)bits);
#elif defined(__aarch64__)
    return vcvt_f32_f16((float16x4_t)bits);
#else
    vf x;
    for (int i = 0; i < LANES; i++) x[i] = half_to_float(bits[i]);
    return x;
#endif
}

GS_FN vf bfloats_to_floats(vh bits) {
#if defined(GS_AVX2)
    return (vf)((vu)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
    return (vf)(__builtin_convertvector(bits, vu) << 16);
#endif
}

// Sixteen bytes, repeated across the vector. The first must be 0: an index's high bytes pick it.
typedef vb ByteTable;

GS_FN ByteTable byte_table(const signed char* values, int bias) {
    ByteTable table = {};
    for (int i = 0; i < 4 * LANES; i++) table[i] = values[i % 16] + bias;
    return table;
}

GS_FN vi look_up(ByteTable table, vi index) {
#if defined(GS_AVX512)
    return (vi)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
#elif defined(GS_AVX2)
    return (vi)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
#elif defined(__aarch64__)
    return (vi)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index);
#else
    for (int i = 0; i < LANES; i++) index[i] = table[index[i]];
    return index;
#endif
}

// The same for each of a lane's four bytes, with any first entry.
GS_FN vi look_up_bytes(ByteTable table, vi indices) {
#if defined(GS_AVX512) || defined(GS_AVX2) || defined(__aarch64__)
    return look_up(table, indices);
#else
    vb bytes = (vb)indices;
    GS_UNROLL(1)
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = table[bytes[i]];
    return (vi)bytes;
#endif
}

// In each lane, the dot product of two pairs of int16.
GS_FN vi dot2(vi a, vi b) {
#if defined(GS_AVX512)
    return (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(GS_AVX2)
    return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
    return (vi)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    return ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

// In each lane, running dot products of four weight codes (which span Span values) and four
// activation codes. `add` may be applied `depth` times before `scaled` must end the run. Where
// `is_unsigned`, weight codes are stored from zero up. Where `is_wide`, the sums are int32.
template <int Span>
struct Dot4 {
#if defined(GS_AVX2)
    // The sums are int16. Wide codes would saturate them, so they pass their sign to the other side.
    enum : int { is_wide = false, is_unsigned = Span <= 128, depth = Span <= 16 ? 8 : Span <= 32 ? 4 : Span <= 64 ? 2 : 1 };
    static GS_FN vi add(vi sum, vi w, vi a) {
        __m256i left = (__m256i)w, right = (__m256i)a;
        if (!is_unsigned) right = _mm256_sign_epi8(right, left), left = _mm256_abs_epi8(left);
        return (vi)((vs)sum + (vs)_mm256_maddubs_epi16(left, right));
    }
    static GS_FN vi multiplier(vi scale) { return (scale & 0xffff) | (vi)((vu)scale << 16); }
    static GS_FN vi scale_of(vi multiplier) { return multiplier >> 16; }
    static GS_FN vi scaled(vi sum, vi multiplier) { return dot2(sum, multiplier); }
#else
    enum : int { is_wide = true };
#if defined(GS_AVX512)
    enum : int { is_unsigned = true, depth = 8 };
    static GS_FN vi add(vi sum, vi w, vi a) { return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)a); }
#elif defined(GS_NEON)
    enum : int { is_unsigned = false, depth = 8 };
    static GS_FN vi add(vi sum, vi w, vi a) { return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)a); }
#else
    enum : int { is_unsigned = false, depth = 8 };
    static GS_FN vi even(vi x) { return (vi)((vs)((vu)x << 8) >> 8); }
    static GS_FN vi odd(vi x) { return (vi)((vs)x >> 8); }
    static GS_FN vi add(vi sum, vi w, vi a) { return sum + dot2(even(w), even(a)) + dot2(odd(w), odd(a)); }
#endif
    static GS_FN vi multiplier(vi scale) { return scale; }
    static GS_FN vi scale_of(vi multiplier) { return multiplier; }
    static GS_FN vi scaled(vi sum, vi multiplier) { return sum * multiplier; }
#endif
};

// In each lane, the sum of four signed bytes.
GS_FN vi sum_bytes(vi x) {
    typedef Dot4<16> Dot;
    const vi sum = Dot::add(vi{}, splat_int(0x01010101), x);
    return Dot::is_wide ? sum : Dot::scaled(sum, Dot::multiplier(splat_int(1)));
}

// Keeps a running sum in a register. Without it the compiler reorders whole-number sums into
// trees, and spills them.
GS_FN void pin(vi& x) {
#if defined(GS_AVX2) || defined(__AVX512F__)
    asm("" : "+v"(x));
#else
    (void)x;
#endif
}

// Swaps the off-diagonal runs of B lanes between two rows.
template <int B, int... I>
GS_FN void exchange(vf& a, vf& b, Indices<I...>) {
#if defined(__clang__)
    vf low = __builtin_shufflevector(a, b, (I & B ? I - B + LANES : I)...);
    b = __builtin_shufflevector(a, b, (I & B ? I + LANES : I + B)...);
#else
    vf low = __builtin_shuffle(a, b, vi{(I & B ? I - B + LANES : I)...});
    b = __builtin_shuffle(a, b, vi{(I & B ? I + LANES : I + B)...});
#endif
    a = low;
}

template <int B = LANES / 2>
GS_FN void transpose(vf* rows) {
    GS_UNROLL(16)
    for (int i = 0; i < LANES; i++)
        if (!(i & B)) exchange<B>(rows[i], rows[i + B], AllLanes());
    if constexpr (B > 1) transpose<B / 2>(rows);
}

// Lane i takes the value of lane i ^ B.
template <int B, int... I>
GS_FN vf swap_lanes(vf x, Indices<I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(x, x, (I ^ B)...);
#else
    return __builtin_shuffle(x, vi{(I ^ B)...});
#endif
}

template <int... I>
GS_FN vi lane_numbers(Indices<I...>) { return vi{I...}; }

// Magnitudes compare as integers, with infinity and NaN above every finite value.
GS_FN void raise_amax(vi& amax, const vf* x, int64_t count) {
    vi top = {};
    for (int64_t i = 0; i < count; i++) top = vmax(top, as_int(x[i]) & 0x7fffffff);
    amax = vmax(amax, top);
}

template <int B = LANES / 2>
GS_FN float amax_value(vi amax) {
    amax = vmax(amax, as_int(swap_lanes<B>(as_float(amax), AllLanes())));
    if constexpr (B > 1) return amax_value<B / 2>(amax);
    else return as_float(amax)[0];
}

// Whether this is the AVX-512 build on one of AMD's processors, which have faster ways to the same bits.
GS_FN bool is_zen() {
#if defined(GS_AVX512) && defined(__AVX512F__)
    return processor().is_amd;
#else
    return false;
#endif
}

// e^x for x <= 0, to about 3 parts in 10 million, and exactly 0 below -86.
GS_FN vf exp_negative(vf x) {
    constexpr float rounder = 12582912.0f;
    vf shifted = fma(x, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
    vf r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
    vf p = fma(fma(fma(splat(1.0f / 720), r, splat(1.0f / 120)), r, splat(1.0f / 24)), r, splat(1.0f / 6));
    p = fma(fma(fma(p, r, splat(0.5f)), r, splat(1)), r, splat(1));
    return x < -86.0f ? splat(0) : p * (vf)(((vu)shifted + 127) << 23);
}

template <class Task>
void parallel(Pool& pool, int64_t count, const Task& task) {
    run_tasks(pool, count, [](const void* context, int64_t i) { (*(const Task*)context)(i); }, &task);
}
