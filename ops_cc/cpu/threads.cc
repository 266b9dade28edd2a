#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

namespace gs::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// How long a thread spins for another, before it gives its core away.
constexpr std::chrono::microseconds kPatience{100};

unsigned current_core() {
#ifdef __linux__
  return sched_getcpu();
#else
  return std::hash<std::thread::id>{}(std::this_thread::get_id());
#endif
}

// Shared with the helpers, because one may start after the caller has returned. It then finds no
// task left, and never touches `task` or `interruption`.
class Work {
 public:
  Work(int64_t tasks, int64_t threads, Interruption& interruption,
       const std::function<void(int64_t)>& task)
      : interruption_(interruption), task_(task), shares_(threads), unfinished_(tasks) {
    for (int64_t i = 0; i < threads; ++i) {
      shares_[i].next = tasks * i / threads;
      shares_[i].end = tasks * (i + 1) / threads;
    }
  }

  // A core starts on the same share of every job, which its cache is likely to hold from the job
  // before, and then helps with the others. It tells whether it has found any task.
  bool drain() {
    const size_t home = current_core();
    bool has_worked = false;
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(home + turn) % shares_.size()];
      for (int64_t i; share.next < share.end && (i = share.next++) < share.end;) {
        run(i);
        has_worked = true;
      }
    }
    return has_worked;
  }

  void wait() {
    // A helper's last task is usually moments from its end, and yielding would lend the core to an
    // idle thread for longer than that.
    const auto patience = Clock::now() + kPatience;
    while (unfinished_ > 0) {
      if (Clock::now() < patience) continue;
      std::this_thread::yield();
      attempt([] {});
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void run(int64_t i) {
    if (!has_failed_) attempt([&] { task_(i); });
    --unfinished_;
  }

  template <class Step>
  void attempt(const Step& step) {
    try {
      interruption_.check();
      step();
    } catch (...) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  Interruption& interruption_;
  const std::function<void(int64_t)>& task_;
  std::vector<Share> shares_;
  std::atomic<int64_t> unfinished_;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

Threads Threads::spawned(int count) {
  return {count, [](std::function<void()> work) { std::thread(std::move(work)).detach(); }};
}

// Where the caller posts its latest job.
class Crew::Board {
 public:
  // Those that have been called, and have not left.
  std::atomic<int> helpers = 0;
  std::atomic<bool> is_closed = false;

  void post(std::shared_ptr<Work> work) {
    std::atomic_store(&work_, std::move(work));
    ++posted_;
  }

  // A helper leaves once no job has had a task for it for a while.
  void help() {
    int64_t seen = 0;
    for (auto patience = Clock::now() + kPatience; !is_closed;) {
      const int64_t posted = posted_;
      if (posted != seen && latest()->drain()) patience = Clock::now() + kPatience;
      if (std::exchange(seen, posted) == posted && Clock::now() > patience) break;
    }
    --helpers;
  }

 private:
  std::shared_ptr<Work> latest() const { return std::atomic_load(&work_); }

  std::shared_ptr<Work> work_;
  std::atomic<int64_t> posted_ = 0;
};

Crew::~Crew() {
  if (board_) board_->is_closed = true;
}

// Waking a thread can take longer than the whole job, so the caller takes tasks too, and waits
// only for those that a helper has begun.
void Crew::parallel_for(int64_t tasks, Interruption& interruption,
                        const std::function<void(int64_t)>& task) {
  if (size() <= 1 || tasks <= 1) {
    for (int64_t i = 0; i < tasks; ++i) {
      if (i > 0) interruption.check();
      task(i);
    }
    return;
  }
  const int64_t threads = std::min<int64_t>(size(), tasks);
  const auto work = std::make_shared<Work>(tasks, threads, interruption, task);
  if (!board_) board_ = std::make_shared<Board>();
  board_->post(work);
  for (int64_t present = board_->helpers; present + 1 < threads; ++present) {
    ++board_->helpers;
    threads_.schedule([board = board_] { board->help(); });
  }
  work->drain();
  work->wait();
}

}  // namespace gs::cpu
