// Which builds of the kernels this processor can run.
#pragma once
#include <vector>

#include "backend.h"
#include "processor.h"

namespace gs {

namespace baseline { extern const Backend backend; }
namespace avx2 { extern const Backend backend; }
namespace avx512 { extern const Backend backend; }
namespace neon { extern const Backend backend; }

// Slowest first.
inline std::vector<const Backend*> usable_backends() {
    std::vector<const Backend*> found{&baseline::backend};
#if defined(__x86_64__)
    if (processor().has_avx2) found.push_back(&avx2::backend);
    if (processor().has_avx512) found.push_back(&avx512::backend);
#elif defined(__aarch64__)
    if (processor().has_dot_product) found.push_back(&neon::backend);
#endif
    return found;
}

}  // namespace gs
