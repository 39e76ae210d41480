// A parallel loop on XLA's own thread pool.
#pragma once
#include <emmintrin.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace moemesh {

// Memory that is the calling thread's until its next call, aligned to a cache line.
template <class T>
T* ThreadScratch(int64_t count) {
  struct alignas(64) Line {
    T values[64 / sizeof(T)];
  };
  thread_local std::vector<Line> memory;
  memory.resize(std::max(memory.size(), count * sizeof(T) / sizeof(Line) + 1));
  return memory.data()->values;
}

// Calls body(i) for each i below `count`. Threads take runs of consecutive items, long ones first, so that
// each streams through memory and all finish together.
template <class Body>
void ParallelFor(xla::ffi::ThreadPool& pool, int64_t count, const Body& body) {
  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
  };
  const int64_t threads = std::clamp<int64_t>(count, 1, std::max<int64_t>(pool.num_threads(), 1));
  // A helper may start after the call has returned. It then finds nothing to claim and never touches `body`.
  auto progress = std::make_shared<Progress>();
  auto work = [progress, count, threads, body = &body] {
    for (int64_t first = progress->claimed; first < count;) {
      const int64_t run = std::max<int64_t>((count - first) / (2 * threads), 1);
      if (!progress->claimed.compare_exchange_weak(first, first + run)) continue;
      for (int64_t i = first; i < first + run; i++) (*body)(i);
      progress->finished += run;
      first = progress->claimed;
    }
  };
  for (int64_t helper = 1; helper < threads; helper++) pool.Schedule(decltype(work)(work));
  work();  // the caller works too, so a busy pool cannot deadlock it
  for (int spins = 0; progress->finished < count; spins++) {
    spins < 1000 ? _mm_pause() : std::this_thread::yield();
  }
}

}  // namespace moemesh
