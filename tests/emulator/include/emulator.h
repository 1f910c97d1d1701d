// What an emulated kernel can ask of the emulator.
#pragma once

struct alignas(8) uint2 { unsigned x, y; };
struct uint3 { unsigned x, y, z; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

#pragma GCC visibility push(default)
namespace emulator {

// `kind` is i for int32 and r for float32. A buffer is F for float32, L for int64, and otherwise B.
struct Argument {
    long long kind, integer, bytes;
    double real;
};

[[noreturn]] void fail(const char* format, ...);
unsigned thread_index();
uint3 block_index();
void* shared_memory();
void barrier();
void warp_barrier();

// Waits for all 32 lanes. `act` then runs once, on what each of them brought.
void with_warp(void (*act)(void** lanes), void* mine);
int shuffle(int value, int from_lane);
bool any_lane(bool holds);

// Checks one access: by this thread or, inside with_warp, by the whole warp.
void touch(const void* address, long bytes, long alignment, bool write);
void start_copy(void* to, const void* from, int bytes);
void finish_copies();

float half_value(unsigned short bits);
unsigned short half_bits(float value);

// Matrices of `size` by `size` whose layout is not documented: here, lane after lane from the last.
// Elements are halves or floats, of `bytes` bytes.
void move_opaque(void* mine, const void* memory, long stride, int size, int bytes, bool transposed, bool store, int alignment);
void multiply_opaque(float* d, const void* a, const void* b, const float* c, int size);

const Argument& next_argument(const char* kinds);
void check_arguments_used();

template <class T> struct Take;
template <class T> struct Take<T*> { static T* next() { return (T*)next_argument(kinds((T*)nullptr)).integer; }
    static const char* kinds(const float*) { return "F"; }
    static const char* kinds(const long*) { return "L"; }
    static const char* kinds(const long long*) { return "L"; }
    static const char* kinds(const void*) { return "FLB"; }
};
template <> struct Take<int> { static int next() { return int(next_argument("i").integer); } };
template <> struct Take<float> { static float next() { return float(next_argument("r").real); } };
template <class T> struct Take<const T&> : Take<T> {};
template <> struct Take<uint3> { static uint3 next() { return block_index(); } };  // Metal's built-in arguments
template <> struct Take<unsigned> { static unsigned next() { return thread_index(); } };

template <class... A>
struct Call {
    Call(void (*kernel)(A...), A... arguments) { check_arguments_used(), kernel(arguments...); }
};

template <class... A>
void call(void (*kernel)(A...)) { Call<A...>{kernel, Take<A>::next()...}; }

}  // namespace emulator
#pragma GCC visibility pop

#define EXPORT(name) extern "C" __attribute__((visibility("default"))) void run_##name() { emulator::call(name); }
