// Runs a grid. Each thread of a block is a fiber. A warp runs as far ahead as it can before the next
// one starts, and every other block takes its warps and lanes in reverse.
#undef _FORTIFY_SOURCE  // it forbids a jump to another stack
#include "threads.h"

#include <fenv.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

namespace emulator {

Running running;
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];

namespace {

enum State { ready, at_barrier, at_warp, finished };

struct Fiber {
    jmp_buf place;
    State state;
    bool started;
    int taken;  // arguments
    void (*act)(void**);
    void* brought;
} fibers[MOST_THREADS];

jmp_buf scheduler, launcher;
void (*kernel)();
uint3 block;
char message[400];

void wait(State state) {
    Fiber& fiber = fibers[running.thread];
    fiber.state = state;
    if (!_setjmp(fiber.place)) _longjmp(scheduler, 1);
}

void live() {
    for (;;) fibers[running.thread].taken = 0, kernel(), wait(finished);
}

void resume(int thread) {
    running.thread = thread;
    if (_setjmp(scheduler)) return;
    if (fibers[thread].started) _longjmp(fibers[thread].place, 1);
    fibers[thread].started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread], context.uc_stack.ss_size = STACK_BYTES, context.uc_link = nullptr;
    makecontext(&context, live, 0);
    setcontext(&context);
}

// Until its next barrier or its end.
State run_warp(int warp, bool reversed) {
    const Fiber* lanes = fibers + 32 * warp;
    for (running.warp = warp;;) {
        void* brought[32];
        for (int i = 0; i < 32; i++) resume(32 * warp + (reversed ? 31 - i : i));
        for (int i = 0; i < 32; i++) {
            if (lanes[i].state != lanes[0].state || (lanes[0].state == at_warp && lanes[i].act != lanes[0].act))
                fail("lanes 0 and %d do not reach the same barrier or warp instruction", i);
            brought[i] = lanes[i].brought;
        }
        if (lanes[0].state != at_warp) return lanes[0].state;
        running.thread = WHOLE_WARP;
        lanes[0].act(brought);
    }
}

void run_block(int warps, bool reversed) {
    running.first_epoch = ++running.epoch;
    forget_copies();
    for (int ended = 0; !ended; running.epoch++) {
        for (int i = 0; i < warps; i++) ended += run_warp(reversed ? warps - 1 - i : i, reversed) == finished;
        if (ended % warps) fail("some warps end while others wait at a barrier");
    }
}

// As CuPy's and Metal's compilers do.
void flush_subnormals() {
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
    uint64_t control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    asm volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
}

}  // namespace

void fail(const char* format, ...) {
    va_list values;
    va_start(values, format);
    const int length = vsnprintf(message, 300, format, values);
    va_end(values);
    snprintf(message + length, 100, " (block %u %u %u, warp %d, thread %d)", block.x, block.y, block.z, running.warp, running.thread);
    _longjmp(launcher, 1);
}

unsigned thread_index() { return running.thread; }
uint3 block_index() { return block; }
void barrier() { wait(at_barrier); }

void with_warp(void (*act)(void**), void* mine) {
    fibers[running.thread].act = act, fibers[running.thread].brought = mine;
    wait(at_warp);
}

void warp_barrier() { with_warp([](void**) { running.warp_epoch[running.warp]++; }, nullptr); }

const Argument& next_argument(const char* kinds) {
    const int index = fibers[running.thread].taken++;
    if (index >= running.argument_count) fail("the kernel takes more arguments");
    const Argument& argument = running.arguments[index];
    const bool absent = argument.kind == 'B' && argument.bytes == 0 && kinds[0] < 'a';
    if (!absent && !strchr(kinds, int(argument.kind))) fail("argument %d is %c, and not one of %s", index, int(argument.kind), kinds);
    return argument;
}

void check_arguments_used() {
    if (fibers[running.thread].taken != running.argument_count) fail("the kernel takes fewer arguments");
}

// Runs the blocks from `first` on. Returns what went wrong, or null.
extern "C" const char* launch(void (*entry)(), const unsigned* first, const unsigned* grid, int threads, int shared_bytes,
                              const Argument* arguments, int count) {
    static fenv_t saved;
    static bool reversed;
    fegetenv(&saved);
    if (_setjmp(launcher)) return fesetenv(&saved), message;
    if (threads % 32 || threads > MOST_THREADS) fail("%d threads in a block", threads);
    kernel = entry, running.arguments = arguments, running.argument_count = count, running.shared_bytes = shared_bytes;
    for (Fiber& fiber : fibers) fiber.started = false;
    flush_subnormals();
    for (block.z = first[2]; block.z < grid[2]; block.z++)
        for (block.y = first[1]; block.y < grid[1]; block.y++)
            for (block.x = first[0]; block.x < grid[0]; block.x++) run_block(threads / 32, reversed = !reversed);
    return fesetenv(&saved), nullptr;
}

}  // namespace emulator
