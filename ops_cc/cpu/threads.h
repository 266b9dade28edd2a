#pragma once

#include <cstdint>
#include <functional>

#include "cpu/interruption.h"

namespace gs::cpu {

// Threads that the engines may borrow. The default is none but the caller's.
struct Threads {
  int count = 1;
  // Starts a function on another thread, which has the caller's floating-point mode.
  std::function<void(std::function<void()>)> schedule;

  // For a caller that has no pool: each helper is a new thread.
  static Threads spawned(int count);

  // Runs task(0) to task(tasks - 1), and returns when all are done, or throws once those that
  // have begun are.
  void parallel_for(int64_t tasks, Interruption& interruption,
                    const std::function<void(int64_t)>& task) const;
};

}  // namespace gs::cpu
