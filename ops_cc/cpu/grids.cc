// Shares the blocks of a user's CUDA kernel among the threads.
//
// Blocks are cut into tasks by the size of the launch alone. A task collects its atomic sums in
// pages of its own, and tasks add those to the arrays in order. So no result depends on the
// threads.
#include <condition_variable>
#include <deque>
#include <mutex>

#include "cpu/device.h"

namespace gs::cpu {
namespace {

constexpr int64_t kMaxTasks = 64;
// About as many threads as repay the cost of a task, if they have no loops.
constexpr int64_t kTaskThreads = 4096;
// A thread may begin another task while the sums of its last one wait their turn.
constexpr int64_t kOpenPerThread = 2;
constexpr int64_t kPagesAhead = 2;
constexpr std::chrono::milliseconds kBetweenChecks{50};

class TaskSums : public Pages {
 public:
  TaskSums(const LaunchJob::Sum& sum, const Launch& launch)
      : sum_(sum),
        data_(launch.buffers[sum.buffer]),
        size_(launch.sizes[sum.buffer]),
        table_(ceil_div(size_, kLength)) {
    table = table_.data();
    open = [](Pages& pages, int64_t number) {
      return static_cast<TaskSums&>(pages).opened(number);
    };
  }

  // Adds them to the array, and starts afresh.
  void hand_in() {
    if (sum_.dtype >= DType::kFloat32) {
      with_compute_type(sum_.dtype, [&](auto zero) { add_pages<decltype(zero), double>(); });
    } else if (sum_.dtype == DType::kInt32) {
      add_pages<unsigned, unsigned long long>();
    } else {
      add_pages<unsigned long long, unsigned long long>();
    }
    for (int64_t number : numbers_) table_[number] = nullptr;
    numbers_.clear();
  }

 private:
  struct alignas(kVectorBytes) Page {
    char bytes[kLength * sizeof(double)];
  };

  void* opened(int64_t number) {
    if (numbers_.size() == pool_.size()) pool_.emplace_back();
    Page& page = pool_[numbers_.size()] = {};
    numbers_.push_back(number);
    return table_[number] = &page;
  }

  template <class T>
  void prefetch(int64_t number) const {
    const T* const start = static_cast<T*>(data_) + number * kLength;
    for (int i = 0; i < kLength; i += kVectorBytes / sizeof(T)) __builtin_prefetch(start + i, 1);
  }

  template <class T, class Sum>
  void add_pages() const {
    for (size_t page = 0; page < numbers_.size(); ++page) {
      if (page + kPagesAhead < numbers_.size()) prefetch<T>(numbers_[page + kPagesAhead]);
      const int64_t number = numbers_[page];
      T* __restrict to = static_cast<T*>(data_) + number * kLength;
      const Sum* __restrict sums = static_cast<const Sum*>(table_[number]);
      const int64_t length = std::min<int64_t>(kLength, size_ - number * kLength);
      if (length == kLength && !sum_.is_also_used) {
        for (int i = 0; i < kLength; ++i) to[i] += sums[i];
        continue;
      }
      // Another task may be storing to an element that this one has left alone.
      for (int i = 0; i < length; ++i) {
        if (sums[i] != 0) to[i] += sums[i];
      }
    }
  }

  LaunchJob::Sum sum_;
  void* data_;
  int64_t size_;
  std::vector<void*> table_;
  std::vector<int64_t> numbers_;
  std::deque<Page> pool_;
};

// Without barriers, each gang is done with its tape before the next begins.
int64_t tape_bytes(const LaunchJob& job) {
  const int64_t tapes = round_up(job.has_barriers ? job.launch.block.size() : 1, Launch::kMaxGang);
  return tapes * job.launch.tape_size * sizeof(*job.launch.tape);
}

// The memory that a task runs in.
class Workspace {
 public:
  Workspace(const LaunchJob& job, Watch& watch) : launch_(job.launch), pages_(Launch::kMaxBuffers) {
    tape_ = allocate_aligned(tape_bytes(job));
    shared_ = allocate_aligned(launch_.shared_size);
    for (const auto& sum : job.sums) pages_[sum.buffer] = &sums_.emplace_back(sum, launch_);
    launch_.tape = static_cast<long long*>(tape_.get());
    launch_.shared = static_cast<char*>(shared_.get());
    launch_.pages = pages_.data();
    launch_.watch = &watch;
  }

  void run(CpuKernel kernel, int64_t first_block, int64_t end_block, ThreadError& error) {
    launch_.first_block = first_block;
    launch_.end_block = end_block;
    launch_.error = &error;
    kernel(launch_);
  }

  void hand_in() {
    for (TaskSums& sums : sums_) sums.hand_in();
  }

 private:
  Launch launch_;
  std::shared_ptr<void> tape_, shared_;
  std::deque<TaskSums> sums_;
  std::vector<Pages*> pages_;
};

// Gives out tasks in order, and has their sums handed in in that order, however they finish.
class TaskQueue {
 public:
  struct Task {
    int64_t number;
    std::unique_ptr<Workspace> space;
  };

  TaskQueue(const LaunchJob& job, Watch& watch, int64_t tasks, int threads)
      : job_(job),
        watch_(watch),
        max_open_(job.sums.empty() ? tasks : kOpenPerThread * threads),
        end_(tasks),
        done_(tasks) {}

  std::optional<Task> begin() {
    const auto may_go_on = [&] { return begun_ >= end_ || begun_ < handed_in_ + max_open_; };
    watch_.check();
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kBetweenChecks, may_go_on)) {
      lock.unlock();
      watch_.check();
      lock.lock();
    }
    if (begun_ >= end_) return {};
    if (spare_.empty()) spare_.push_back(std::make_unique<Workspace>(job_, watch_));
    Task task{begun_++, std::move(spare_.back())};
    spare_.pop_back();
    return task;
  }

  // Whoever finishes the task that is due also hands in those that waited for it.
  void finish(Task task) {
    std::unique_lock lock(mutex_);
    if (job_.sums.empty()) return spare_.push_back(std::move(task.space));
    done_[task.number] = std::move(task.space);
    if (task.number != handed_in_) return;
    while (handed_in_ < end_ && done_[handed_in_]) {
      std::unique_ptr<Workspace> space = std::move(done_[handed_in_]);
      lock.unlock();
      space->hand_in();
      lock.lock();
      spare_.push_back(std::move(space));
      ++handed_in_;
      changed_.notify_all();
    }
  }

  void stop() {
    const std::lock_guard lock(mutex_);
    end_ = 0;
    changed_.notify_all();
  }

 private:
  const LaunchJob& job_;
  Watch& watch_;
  const int64_t max_open_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t begun_ = 0, handed_in_ = 0, end_;
  std::vector<std::unique_ptr<Workspace>> done_, spare_;
};

}  // namespace

ThreadError CpuDevice::run_grid(const void* code, const LaunchJob& job) {
  const int64_t blocks = job.launch.grid.size();
  const int64_t least = job.has_loops ? 1 : ceil_div(kTaskThreads, job.launch.block.size());
  const int64_t per_task = job.is_serial ? blocks : std::max(least, ceil_div(blocks, kMaxTasks));
  const int64_t tasks = ceil_div(blocks, per_task);
  std::vector<ThreadError> errors(tasks);
  const int64_t affordable = LaunchJob::kMaxTapeBytes / (kOpenPerThread * tape_bytes(job) + 1);
  const int threads = std::clamp<int64_t>(affordable, 1, crew_.size());
  TaskQueue queue(job, interruption_, tasks, threads);

  parallel_for(std::min<int64_t>(threads, tasks), [&](int64_t) {
    try {
      while (auto task = queue.begin()) {
        const int64_t first = task->number * per_task;
        ThreadError& error = errors[task->number];
        task->space->run(reinterpret_cast<CpuKernel>(code), first,
                         std::min(blocks, first + per_task), error);
        error.found ? queue.stop() : queue.finish(std::move(*task));
      }
    } catch (...) {
      queue.stop();
      throw;
    }
  });
  const auto first = std::find_if(errors.begin(), errors.end(), [](auto& e) { return e.found; });
  return first == errors.end() ? ThreadError{} : *first;
}

void CpuDevice::fill(void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  for_ranges(bytes, 8 * kTaskElements, [&](int64_t begin, int64_t end) {
    char* const start = static_cast<char*>(to) + begin;
    from ? std::memcpy(start, static_cast<const char*>(from) + begin, end - begin)
         : std::memset(start, 0, end - begin);
  });
}

}  // namespace gs::cpu
