#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace gs::cpu {
namespace {

// Shared with the helpers, because one may start after the caller has returned. It then finds no
// task left, and never touches `task`.
struct Work {
  int64_t tasks;
  const std::function<void(int64_t)>* task;
  std::atomic<int64_t> next{0}, finished{0};
  std::once_flag first_error;
  std::exception_ptr error;

  void drain() {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      try {
        (*task)(i);
      } catch (...) {
        std::call_once(first_error, [&] { error = std::current_exception(); });
      }
      finished.fetch_add(1, std::memory_order_release);
    }
  }
};

}  // namespace

// Waking a thread can take longer than the whole job, so the caller takes tasks too, and waits
// only for those that a helper has begun.
void Threads::parallel_for(int64_t tasks, const std::function<void(int64_t)>& task) const {
  if (count <= 1 || tasks <= 1) {
    for (int64_t i = 0; i < tasks; ++i) task(i);
    return;
  }
  const auto work = std::make_shared<Work>();
  work->tasks = tasks;
  work->task = &task;
  for (int64_t helper = 1; helper < std::min<int64_t>(count, tasks); ++helper) {
    schedule([work] { work->drain(); });
  }
  work->drain();
  while (work->finished.load(std::memory_order_acquire) < tasks) std::this_thread::yield();
  if (work->error) std::rethrow_exception(work->error);
}

}  // namespace gs::cpu
