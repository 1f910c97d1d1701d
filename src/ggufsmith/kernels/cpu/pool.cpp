#include "pool.h"

#include <chrono>
#include <utility>

#if defined(__MINGW32__)
#include <pthread.h>
#endif

namespace gs {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

Pool::Pool(int threads, std::function<void()> poll) : poll_(std::move(poll)) {
    try {
        for (int i = 1; i < threads; i++) workers_.emplace_back([this] { serve(); });
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    {
        std::lock_guard lock(state_);
        stopping_ = true;
        generation_++;
    }
    wake_.notify_all();
    for (auto& worker : workers_) worker.join();
}

void Pool::serve() {
    for (uint64_t seen = 0;;) {
        // The next job usually follows within microseconds, sooner than a sleeping thread wakes.
        for (auto until = Clock::now() + 300us; generation_ == seen && Clock::now() < until;) std::this_thread::yield();
        {
            std::unique_lock lock(state_);
            wake_.wait(lock, [&] { return generation_ != seen; });
            if (stopping_) return;
            seen = generation_;
            if (!open_) continue;
            inside_++;
        }
        work(false);
        inside_--;
    }
}

void Pool::work(bool polling) {
    try {
        auto due = Clock::now() + 100ms;
        for (int64_t i; (i = next_++) < count_;) {
            task_(context_, i);
            if (polling && Clock::now() > due) {
                poll_();
                due = Clock::now() + 100ms;
            }
        }
    } catch (...) {
        std::lock_guard lock(state_);
        failure_ = std::current_exception();
        next_ = count_;
    }
}

void Pool::run(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    if (count == 1) return task(context, 0);
    std::lock_guard one_at_a_time(running_);
    {
        std::lock_guard lock(state_);
        count_ = count, task_ = task, context_ = context, next_ = 0, open_ = true;
        generation_++;
    }
    wake_.notify_all();
    work(true);
    {
        std::lock_guard lock(state_);
        open_ = false;
    }
    while (inside_ > 0) std::this_thread::yield();
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

int thread_count(const Pool& pool) { return pool.threads(); }

void run_tasks(Pool& pool, int64_t count, void (*task)(const void*, int64_t), const void* context) {
    pool.run(count, task, context);
}

namespace {

struct alignas(64) Line { char bytes[64]; };
struct Buffers { std::vector<Line> of_slot[2]; };

Buffers& own_buffers() {
#if defined(__MINGW32__)  // where a thread_local is freed before its destructor runs (GCC's bug 80816)
    static const pthread_key_t key = [] {
        pthread_key_t created;
        pthread_key_create(&created, [](void* buffers) { delete static_cast<Buffers*>(buffers); });
        return created;
    }();
    if (!pthread_getspecific(key)) pthread_setspecific(key, new Buffers);
    return *static_cast<Buffers*>(pthread_getspecific(key));
#else
    thread_local Buffers buffers;
    return buffers;
#endif
}

}  // namespace

void* scratch(Scratch slot, size_t bytes) {
    auto& buffer = own_buffers().of_slot[int(slot)];
    if (buffer.size() * sizeof(Line) < bytes) buffer = std::vector<Line>(bytes / sizeof(Line) + 1);
    return buffer.data();
}

}  // namespace gs
