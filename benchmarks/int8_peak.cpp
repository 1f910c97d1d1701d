// Prints the int8 multiplications and additions that one core does in a second, on registers alone.
#include <chrono>
#include <cstdio>

#if defined(__AVX512VNNI__)
#include <immintrin.h>
typedef __m512i Vector;
#define VECTOR "+v"
static Vector add(Vector sum, Vector a, Vector b) { return _mm512_dpbusd_epi32(sum, a, b); }
#elif defined(__AVX2__)
#include <immintrin.h>
typedef __m256i Vector;
#define VECTOR "+x"
static Vector add(Vector sum, Vector a, Vector b) { return _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b)); }
#else
#include <arm_neon.h>
typedef int32x4_t Vector;
#define VECTOR "+w"
static Vector add(Vector sum, Vector a, Vector b) { return vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b); }
#endif

int main() {
    constexpr long STEPS = 1 << 28, SUMS = 12;
    Vector sums[SUMS] = {}, a = {}, b = {};
    const auto start = std::chrono::steady_clock::now();
    for (long step = 0; step < STEPS; step++) {
#pragma GCC unroll 12
        for (int i = 0; i < SUMS; i++) {
            asm volatile("" : VECTOR(a), VECTOR(b));
            sums[i] = add(sums[i], a, b);
            asm volatile("" : VECTOR(sums[i]));
        }
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    std::printf("%g\n", 2.0 * STEPS * SUMS * sizeof(Vector) / taken.count());
}
