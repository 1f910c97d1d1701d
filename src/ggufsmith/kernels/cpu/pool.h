// A pool of threads, of which the caller is one.
#pragma once
#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "backend.h"

namespace gs {

class Pool {
public:
    // The calling thread runs `poll` now and then during long work. If it throws, the work stops.
    Pool(int threads, std::function<void()> poll);
    ~Pool();
    int threads() const { return int(workers_.size()) + 1; }
    void run(int64_t count, void (*task)(const void*, int64_t), const void* context);

private:
    void serve();
    void work(bool polling);
    void stop();

    std::function<void()> poll_;
    std::vector<std::thread> workers_;
    std::mutex running_, state_;
    std::condition_variable wake_;
    std::atomic<uint64_t> generation_{0};
    std::atomic<int64_t> next_{0};
    std::atomic<int> inside_{0};
    bool open_ = false, stopping_ = false;
    int64_t count_ = 0;
    void (*task_)(const void*, int64_t) = nullptr;
    const void* context_ = nullptr;
    std::exception_ptr failure_;
};

}  // namespace gs
