// Which builds of the kernels this processor can run.
#pragma once
#include <vector>

#include "backend.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace gs {

namespace baseline { extern const Backend backend; }
namespace avx2 { extern const Backend backend; }
namespace avx512 { extern const Backend backend; }
namespace neon { extern const Backend backend; }

// Slowest first.
inline std::vector<const Backend*> usable_backends() {
    std::vector<const Backend*> found{&baseline::backend};
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    found.push_back(&avx2::backend);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
        found.push_back(&avx512::backend);
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon::backend);
#elif defined(__aarch64__) && defined(__APPLE__)
    found.push_back(&neon::backend);
#endif
    return found;
}

}  // namespace gs
