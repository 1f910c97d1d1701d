// Checks every load and store of a kernel. Kernels are compiled with the compiler's sanitizers, which
// report each access here in place of their own libraries. An access must lie within an argument's
// buffer, the block's shared memory or a stack. In shared memory, what is read must have been written,
// and a barrier must stand between a write and any other thread's access.
#include <dlfcn.h>
#include <string.h>

#include <vector>

#include "threads.h"

namespace emulator {
namespace {

constexpr long MOST_SHARED = 1 << 18;

struct Access {
    int64_t epoch, warp_epoch;
    int warp, thread;

    static Access now() { return {running.epoch, running.warp_epoch[running.warp], running.warp, running.thread}; }
    bool races() const {
        if (epoch < running.epoch) return false;
        if (warp != running.warp) return true;
        return warp_epoch == running.warp_epoch[warp] && (thread != running.thread || thread == WHOLE_WARP);
    }
};

// Two bytes. `read` is the one that is most likely to race with a later write.
struct Cell {
    Access written, read;
    int64_t copying_since;
} cells[MOST_SHARED / 2];

alignas(128) char shared[MOST_SHARED];

struct Copy { void* to; const void* from; int bytes; };
std::vector<Copy> copies[MOST_THREADS];

bool inside(const void* address, long bytes, const void* start, long length) {
    const uintptr_t offset = uintptr_t(address) - uintptr_t(start);
    return offset < uintptr_t(length) && offset + bytes <= uintptr_t(length);
}

void touch_shared(long offset, long bytes, bool write) {
    for (long at = offset; at < offset + bytes; at += 2) {
        Cell& cell = cells[at / 2];
        if (cell.copying_since >= running.first_epoch) fail("race: shared byte %ld is still being copied", at);
        if (cell.written.races()) fail("race: no barrier since another thread wrote shared byte %ld", at);
        if (write) {
            if (cell.read.races()) fail("race: no barrier since another thread read shared byte %ld", at);
            cell.written = Access::now();
        } else if (cell.written.epoch < running.first_epoch) {
            fail("shared byte %ld is read before it is written", at);
        } else if (!cell.read.races()) {
            cell.read = Access::now();
        } else {
            cell.read.thread = WHOLE_WARP;
        }
    }
}

void mark_copying(const Copy& copy, int64_t since) {
    for (int i = 0; i < copy.bytes; i += 2) cells[((char*)copy.to - shared + i) / 2].copying_since = since;
}

}  // namespace

void* shared_memory() { return shared; }

void touch(const void* address, long bytes, long alignment, bool write) {
    if (inside(address, bytes, stacks, sizeof stacks)) return;
    if (uintptr_t(address) & (alignment - 1)) fail("misaligned: an access of %ld bytes needs alignment to %ld", bytes, alignment);
    if (inside(address, bytes, shared, running.shared_bytes)) return touch_shared((const char*)address - shared, bytes, write);
    for (const Argument* a = running.arguments; a < running.arguments + running.argument_count; a++)
        if (inside(address, bytes, (const void*)a->integer, a->bytes)) return;
    if (inside(address, bytes, running.arguments, running.argument_count * sizeof(Argument))) return;
    Dl_info library;  // a kernel's constants
    if (!write && dladdr(address, &library) && strstr(library.dli_fname, "kernel-")) return;
    fail("overrun: a %s of %ld bytes is outside every buffer", write ? "write" : "read", bytes);
}

void start_copy(void* to, const void* from, int bytes) {
    touch(from, bytes, bytes, false), touch(to, bytes, bytes, true);
    copies[running.thread].push_back({to, from, bytes});
    mark_copying(copies[running.thread].back(), running.epoch);
}

void finish_copies() {
    for (const Copy& copy : copies[running.thread]) {
        mark_copying(copy, 0);
        touch(copy.to, copy.bytes, copy.bytes, true);
        memcpy(copy.to, copy.from, copy.bytes);
    }
    copies[running.thread].clear();
}

void forget_copies() {
    for (auto& pending : copies) pending.clear();
}

}  // namespace emulator

using emulator::touch;

extern "C" {
#define HOOKS(bytes) \
    void __tsan_read##bytes(void* p) { touch(p, bytes, 1, false); } \
    void __tsan_write##bytes(void* p) { touch(p, bytes, 1, true); } \
    void __tsan_unaligned_read##bytes(void* p) { touch(p, bytes, 1, false); } \
    void __tsan_unaligned_write##bytes(void* p) { touch(p, bytes, 1, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* p, long bytes) { touch(p, bytes, 1, false); }
void __tsan_write_range(void* p, long bytes) { touch(p, bytes, 1, true); }
void* __tsan_memcpy(void* to, const void* from, long bytes) { return touch(from, bytes, 1, false), touch(to, bytes, 1, true), memcpy(to, from, bytes); }
void* __tsan_memset(void* to, int value, long bytes) { return touch(to, bytes, 1, true), memset(to, value, bytes); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __ubsan_handle_type_mismatch_v1(void*, void*) { emulator::fail("misaligned: a pointer is not aligned for its type"); }
void __ubsan_handle_out_of_bounds(void*, void*) { emulator::fail("overrun: an index is outside its array"); }
#define OVERFLOW(operation) \
    void __ubsan_handle_##operation##_overflow(void*, void*, void*) { emulator::fail("overflow: of a signed integer in " #operation); }
OVERFLOW(add) OVERFLOW(sub) OVERFLOW(mul) OVERFLOW(negate) OVERFLOW(divrem)
}
