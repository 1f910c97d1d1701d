// Asks the processor itself, since __builtin_cpu_supports needs a library that clang-cl does not link.
#include "processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace gs {
namespace {

#if defined(__x86_64__)
struct Leaf {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    explicit Leaf(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool has_all(unsigned word, unsigned bits) { return (word & bits) == bits; }

// The kinds of register that the operating system saves.
unsigned saved_registers() {
    if (!has_all(Leaf(1).ecx, bit_OSXSAVE)) return 0;
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

Processor detect() {
    constexpr unsigned YMM = 0x06, ZMM = 0xe6;
    const Leaf extended(7);
    Processor found{};
    found.has_avx2 = has_all(saved_registers(), YMM) && has_all(Leaf(1).ecx, bit_FMA | bit_F16C) &&
                     has_all(extended.ebx, bit_AVX2);
    found.has_avx512 = found.has_avx2 && has_all(saved_registers(), ZMM) && has_all(extended.ecx, bit_AVX512VNNI) &&
                       has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    found.has_avx512_bf16 = found.has_avx512 && has_all(Leaf(7, 1).eax, bit_AVX512BF16);
    found.is_amd = Leaf(0).ebx == signature_AMD_ebx;
    return found;
}
#else
Processor detect() {
    Processor found{};
#if defined(__aarch64__) && defined(__linux__)
    found.has_dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
    found.has_dot_product = true;
#endif
    return found;
}
#endif

}  // namespace

const Processor& processor() {
    static const Processor found = detect();
    return found;
}

}  // namespace gs
