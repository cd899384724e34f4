// The kernels' own thread pool. XLA's cannot serve: a handler may be running on it.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <vector>

namespace jaxir {

void set_threads(int count);
int thread_count();

void run_tasks(int64_t count, void (*task)(const void* context, int64_t index), const void* context);

// Call body(0) .. body(count - 1) and wait for them. Each thread takes a contiguous share, then helps
// with the others'. `worthwhile` is false for work too small to repay a hand-over.
template <class Body>
void parallel_for(int64_t count, bool worthwhile, const Body& body) {
  if (worthwhile && count > 1) {
    run_tasks(count, [](const void* f, int64_t i) { (*static_cast<const Body*>(f))(i); }, &body);
  } else {
    for (int64_t i = 0; i < count; ++i) body(i);
  }
}

// Working memory that a thread keeps between calls, aligned for any vector.
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace jaxir
