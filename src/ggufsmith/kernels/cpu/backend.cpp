// Compiled once for each instruction set, with GS_ISA as its name. All but the table at the end has
// internal linkage, and no standard-library template is used, so the linker cannot mix two builds.
#include "backend.h"
#include "processor.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace gs::GS_ISA {
namespace {
#include "simd.h"
#include "../blocks/formats.h"
#include "../encoders/encoders.h"
#include "../encoders/feedback.h"
#include "bfloat.h"
#include "coarse.h"
#include "decode.h"
#include "encode.h"
#include "activations.h"
#include "rowwise.h"
#include "hadamard.h"
#include "statistics.h"
#include "copies.h"
#include "strips.h"
#include "matmul_float.h"
#include "matmul_bfloat.h"
#include "narrow.h"
#include "matmul_coarse.h"
#include "panel.h"
#include "packed.h"
#include "matmul_int8.h"
#include "matmul.h"
#include "algebra.h"
#include "moments.h"
#include "feedback.h"
#include "cache.h"
#include "attention_tiles.h"
#include "attention_few.h"
#include "attention.h"
#include "scan.h"
}  // namespace

#define GS_QUOTED(name) #name
#define GS_NAME(name) GS_QUOTED(name)

extern const Backend backend = {
    GS_NAME(GS_ISA), row_bytes, encode, decode, matmul, attention, cache_blocks,
    rms_norm, rope, swiglu, softmax, mix, add_squares, add_products, factor_block, round_span,
    center, activate, scan, packed_bytes, pack, store_cells, add_moments,
    amax, softmax_statistics, gather, add, hadamard_rows,
};

}  // namespace gs::GS_ISA
