// The state of the running block, which the scheduler and the memory checks share.
#include <stdint.h>

#include "include/emulator.h"

namespace emulator {

constexpr int MOST_THREADS = 512, STACK_BYTES = 1 << 17, WHOLE_WARP = -1;

struct Running {
    const Argument* arguments;
    int argument_count, shared_bytes;
    int thread, warp;  // `thread` is WHOLE_WARP inside with_warp
    // How many barriers the block has passed, and each warp. They never start again from 0.
    int64_t epoch, first_epoch, warp_epoch[MOST_THREADS / 32];
};

extern Running running;
extern char stacks[MOST_THREADS][STACK_BYTES];

void forget_copies();

}  // namespace emulator
