// Work on torch's threads.
#pragma once

#include "integers.h"

struct PoolFailure {};

// A borrowed function of no arguments. Unlike a template argument, it is compiled only once.
struct Work {
  template <class Function>
  Work(const Function& function)
      : call([](void* self) { (*static_cast<const Function*>(self))(); }),
        context(const_cast<Function*>(&function)) {}

  void (*call)(void*);
  void* context;
};

// Calls `work` on so many threads at once, or on fewer: it must share out its tasks itself.
inline void on_threads(const ThreadPool& pool, Index threads, Work work) {
  if (threads > 1 && pool.torch_parallel_for) {
    const auto call = [](Index, Index, void* context) {
      const Work& each = *static_cast<Work*>(context);
      each.call(each.context);
    };
    if (pool.torch_parallel_for(0, threads, 1, call, &work)) throw PoolFailure{};
  } else if (threads > 1 && pool.gomp_parallel) {
    pool.gomp_parallel(work.call, work.context, 0, 0);  // 0 is as many threads as torch has set
  } else {
    work.call(work.context);
  }
}

// Hands out numbers from 0 up, each to one thread.
class Counter {
 public:
  Index take(Index count = 1) { return __atomic_fetch_add(&next_, count, __ATOMIC_RELAXED); }
  Index peek() const { return __atomic_load_n(&next_, __ATOMIC_RELAXED); }

 private:
  Index next_ = 0;
};
