// What this processor can do, as far as the kernels care.
#pragma once

namespace gs {

struct Processor {
    bool has_avx2;  // with FMA and F16C
    bool has_avx512;  // BW, DQ, VL and VNNI
    bool has_avx512_bf16;
    bool is_amd;
    bool has_dot_product;  // on Arm
};

const Processor& processor();

}  // namespace gs
