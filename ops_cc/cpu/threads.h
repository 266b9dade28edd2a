#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "cpu/interruption.h"

namespace gs::cpu {

// Threads that the engines may borrow. The default is none but the caller's.
struct Threads {
  int count = 1;
  // Starts a function on another thread, which has the caller's floating-point mode.
  std::function<void(std::function<void()>)> schedule;

  // For a caller that has no pool: each helper is a new thread.
  static Threads spawned(int count);
};

// The threads that help one call of an op. They wait a moment after each job for the next, since
// it takes longer to wake a thread than to run a small step of a loop.
class Crew {
 public:
  explicit Crew(Threads threads) : threads_(std::move(threads)) {}
  Crew(const Crew&) = delete;
  ~Crew();

  int size() const { return threads_.count; }

  // Runs task(0) to task(tasks - 1), and returns when all are done, or throws once those that
  // have begun are.
  void parallel_for(int64_t tasks, Interruption& interruption,
                    const std::function<void(int64_t)>& task);

 private:
  class Board;

  Threads threads_;
  std::shared_ptr<Board> board_;
};

}  // namespace gs::cpu
