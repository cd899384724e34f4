#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace jaxir {
namespace {

constexpr int kMaxThreads = 256;
// A step makes hundreds of calls, microseconds apart. Workers bridge those gaps awake, then sleep.
constexpr std::chrono::microseconds kAwakeFor{500};
constexpr int kSpinsPerYield = 64;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spin for a moment. If `ready` stays false, let any other thread that wants this core have it.
template <class Ready>
bool spin(const Ready& ready) {
  for (int i = 0; i < kSpinsPerYield; ++i) {
    if (ready()) return true;
    relax();
  }
  std::this_thread::yield();
  return false;
}

class Pool {
 public:
  void resize(int threads) {
    std::lock_guard lock(in_use_);
    threads_ = std::clamp(threads, 1, kMaxThreads);
  }

  int size() const { return threads_; }

  void run(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    std::unique_lock lock(in_use_, std::try_to_lock);
    if (!lock || threads_ == 1) {  // another device's program has the workers
      for (int64_t i = 0; i < count; ++i) task(context, i);
      return;
    }
    // Started from a handler, workers inherit its floating-point mode, and so round as it does.
    for (; started_ < threads_; ++started_) std::thread(&Pool::serve, this, started_).detach();

    task_ = task;
    context_ = context;
    share_count_ = threads_;
    for (int t = 0; t < share_count_; ++t) {
      shares_[t].next.store(count * t / share_count_, std::memory_order_relaxed);
      shares_[t].end = count * (t + 1) / share_count_;
    }
    job_ = ++jobs_;
    if (sleepers_ > 0) {
      std::lock_guard sleep_lock(sleep_);
      wake_.notify_all();
    }
    work(0);
    // Every task is taken by now, so only workers that joined are waited for, never a sleeping one.
    job_ = 0;
    while (!spin([&] { return joined_ == 0; })) {
    }
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void work(int thread) {
    for (int step = 0; step < share_count_; ++step) {
      Share& share = shares_[(thread + step) % share_count_];
      for (int64_t i; (i = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
        task_(context_, i);
      }
    }
  }

  void serve(int thread) {
    uint64_t served = 0;
    for (;;) {
      await_job_after(served);
      ++joined_;
      if (const uint64_t job = job_; job > served) {
        served = job;
        if (thread < share_count_) work(thread);
      }
      --joined_;
    }
  }

  void await_job_after(uint64_t served) {
    const auto deadline = std::chrono::steady_clock::now() + kAwakeFor;
    while (std::chrono::steady_clock::now() < deadline) {
      if (spin([&] { return job_ > served; })) return;
    }
    std::unique_lock lock(sleep_);
    ++sleepers_;
    if (job_ <= served) wake_.wait(lock);
    --sleepers_;
  }

  std::mutex in_use_, sleep_;
  std::condition_variable wake_;
  std::atomic<int> threads_{1};
  int started_ = 1;
  uint64_t jobs_ = 0;

  alignas(64) std::atomic<uint64_t> job_{0};  // the open job's number, or 0
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  int share_count_ = 0;
  alignas(64) std::atomic<int> joined_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  Share shares_[kMaxThreads];
};

Pool& pool() {
  static Pool* const instance = new Pool;  // never destroyed: its workers outlive main
  return *instance;
}

}  // namespace

void set_threads(int count) { pool().resize(count); }

int thread_count() { return pool().size(); }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  pool().run(count, task, context);
}

}  // namespace jaxir
