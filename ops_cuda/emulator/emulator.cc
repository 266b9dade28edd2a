#include "emulator/emulator.h"

#include <ucontext.h>

#include <deque>
#include <map>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "loops/launch.h"

thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace gs::emulator {

thread_local bool reversed = false;

namespace {

constexpr unsigned kWarpSize = 32;
constexpr size_t kStackBytes = 256 * 1024;

// Where a fiber goes on. swapcontext would make a system call at each switch, which took most of
// the time, and AddressSanitizer intercepts both that and the library's longjmp.
using Continuation = void* [5];

__attribute__((noinline, no_sanitize_address)) void resume(Continuation& to) {
  __builtin_longjmp(to, 1);
}

template <class Leave>
__attribute__((noinline, no_sanitize_address)) void suspend(Continuation& from,
                                                            const Leave& leave) {
  if (__builtin_setjmp(from) == 0) leave();
}

void switch_context(Continuation& from, Continuation& to) {
  // Through a pointer, so that the compiler cannot tell the sanitizer that it never returns.
  static void (*volatile const jump)(Continuation&) = resume;
  suspend(from, [&] { jump(to); });
}

Extent extent_of(dim3 size) { return {size.x, size.y, size.z}; }

// The place of the block or thread that runs at this turn.
dim3 place_at(int64_t turn, dim3 size) {
  const Extent extent = extent_of(size);
  const Extent place = extent.place(reversed ? extent.size() - 1 - turn : turn);
  return {place.x, place.y, place.z};
}

struct Fiber {
  Continuation context;
  bool has_begun = false;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

// The threads of one warp that shuffle with the same mask.
struct Shuffle {
  std::vector<Fiber*> waiting;
  uint64_t offers[2][kWarpSize] = {};  // Two rounds: a lane may offer again before all have taken.
  int round = 0;
};

class Block {
 public:
  Block(const std::function<void()>& kernel, size_t shared_bytes)
      : dynamic_shared(shared_bytes, '\xff'),
        kernel_(kernel),
        threads_(extent_of(blockDim).size()) {}

  static thread_local Block* current;
  std::vector<char> dynamic_shared;

  void run() {
    current = this;
    // Woken threads go first, so that one warp gets as far ahead of the others as it may.
    while (started_ < threads_ || !ready_.empty()) {
      if (ready_.empty()) ready_.push_back(new_fiber());
      running_ = ready_.front();
      ready_.pop_front();
      std::exchange(running_->has_begun, true) ? switch_context(scheduler_, running_->context)
                                               : begin(*running_);
      // Threads that have returned do not hold up a barrier.
      if (at_barrier_.size() + finished_ == threads_) {
        verdict_ = std::exchange(votes_, 0);
        wake(at_barrier_);
      }
    }
    if (finished_ < threads_) {
      pool().clear();
      throw std::runtime_error(fault_);
    }
  }

  int sync(bool vote) {
    votes_ += vote;
    wait_in(at_barrier_);
    return verdict_;
  }

  const uint64_t* exchange(unsigned mask, uint64_t value, unsigned wanted) {
    const unsigned lane = own_lane();
    if (!(mask >> lane & 1) || !(mask >> wanted & 1)) {
      fault_ = "the mask of a shuffle lacks a thread that takes part";
      std::vector<Fiber*> never_woken;  // A fiber cannot throw.
      wait_in(never_woken);
    }
    Shuffle& shuffle = shuffles_[{own_warp(), mask}];
    uint64_t* offers = shuffle.offers[shuffle.round];
    offers[lane] = value;
    if (!end_round(shuffle, mask, 1)) wait_in(shuffle.waiting);
    return offers;
  }

  void* shared_memory(int key, size_t bytes) {
    return shared_.try_emplace(key, bytes, 0xff).first->second.data();
  }

 private:
  // A fiber takes one thread after another, so a kernel that never waits needs only one. Then it
  // waits for a later block.
  static void run_threads() {
    for (;;) {
      Block& block = *current;
      while (block.started_ < block.threads_) {
        threadIdx = place_at(block.started_++, blockDim);
        block.kernel_();
        block.finish_thread();
      }
      switch_context(block.running_->context, block.scheduler_);
    }
  }

  static unsigned own_warp() { return thread_number() / kWarpSize; }

  // If all have come. Threads that have returned hold up nothing, and offer 0.
  bool end_round(Shuffle& shuffle, unsigned mask, int running) {
    const int expected = __builtin_popcount(mask & ~returned_[own_warp()]);
    if (int(shuffle.waiting.size()) + running < expected) return false;
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      if (returned_[own_warp()] >> lane & 1) shuffle.offers[shuffle.round][lane] = 0;
    }
    shuffle.round ^= 1;
    wake(shuffle.waiting);
    return true;
  }

  void finish_thread() {
    ++finished_;
    returned_[own_warp()] |= 1u << own_lane();
    for (auto& [key, shuffle] : shuffles_) {
      if (key.first == own_warp() && !shuffle.waiting.empty()) end_round(shuffle, key.second, 0);
    }
  }

  static std::deque<Fiber>& pool() {
    thread_local std::deque<Fiber> fibers;
    return fibers;
  }

  Fiber* new_fiber() {
    if (fibers_ == pool().size()) pool().emplace_back();
    return &pool()[fibers_++];
  }

  void begin(Fiber& fiber) {
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {fiber.stack.get(), 0, kStackBytes};
    start.uc_link = nullptr;
    makecontext(&start, run_threads, 0);
    suspend(scheduler_, [&] { setcontext(&start); });
  }

  void wait_in(std::vector<Fiber*>& queue) {
    const dim3 self = threadIdx;
    queue.push_back(running_);
    switch_context(running_->context, scheduler_);
    threadIdx = self;
  }

  void wake(std::vector<Fiber*>& queue) {
    ready_.insert(ready_.end(), queue.begin(), queue.end());
    queue.clear();
  }

  const std::function<void()>& kernel_;
  const unsigned threads_;
  const char* fault_ = "emulated threads are deadlocked";
  int votes_ = 0, verdict_ = 0;
  // By warp, a bit for each thread that has returned.
  unsigned returned_[Launch::kWideBlock / kWarpSize] = {};
  Continuation scheduler_;
  Fiber* running_ = nullptr;
  unsigned started_ = 0, finished_ = 0, fibers_ = 0;
  std::deque<Fiber*> ready_;
  std::vector<Fiber*> at_barrier_;
  // By warp and mask.
  std::map<std::pair<unsigned, unsigned>, Shuffle> shuffles_;
  std::map<int, std::vector<unsigned char>> shared_;
};

thread_local Block* Block::current = nullptr;

}  // namespace

void launch(dim3 blocks, dim3 threads, const std::function<void()>& kernel, size_t shared_bytes) {
  const int64_t count = extent_of(blocks).size();
  if (count * extent_of(threads).size() == 0)
    throw std::runtime_error("invalid launch configuration");
  log("launch", count);
  if (!mock.runs_kernels) return;
  gridDim = blocks;
  blockDim = threads;
  for (int64_t turn = 0; turn < count; ++turn) {
    blockIdx = place_at(turn, blocks);
    Block(kernel, shared_bytes).run();
  }
}

int sync_block(bool vote) { return Block::current->sync(vote); }

const uint64_t* exchange(unsigned mask, uint64_t value, unsigned wanted) {
  return Block::current->exchange(mask, value, wanted);
}

void* shared_memory(int key, size_t bytes) { return Block::current->shared_memory(key, bytes); }

char* dynamic_shared_memory() { return Block::current->dynamic_shared.data(); }

}  // namespace gs::emulator
