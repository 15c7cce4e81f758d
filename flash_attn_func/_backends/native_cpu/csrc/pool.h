// Work on torch's threads.
#pragma once

#include "integers.h"

struct PoolFailure {};

// Calls work() on so many threads at once, or on fewer: it must share out its tasks itself.
template <class Work>
void on_threads(const ThreadPool& pool, Index threads, Work work) {
  if (threads > 1 && pool.torch_parallel_for) {
    const auto call = [](Index, Index, void* context) { (*static_cast<Work*>(context))(); };
    if (pool.torch_parallel_for(0, threads, 1, call, &work)) throw PoolFailure{};
  } else if (threads > 1 && pool.gomp_parallel) {
    const auto call = [](void* context) { (*static_cast<Work*>(context))(); };
    pool.gomp_parallel(call, &work, 0, 0);  // 0 threads is the number that torch has set
  } else {
    work();
  }
}

// Hands out numbers from 0 up, each to one thread.
class Counter {
 public:
  Index take(Index count = 1) { return __atomic_fetch_add(&next_, count, __ATOMIC_RELAXED); }

 private:
  Index next_ = 0;
};
