#include "cpu/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <bitset>
#include <cstdlib>
#include <list>
#include <mutex>
#include <optional>
#include <sstream>

#include "core/error.h"
#include "core/rounding.h"
#include "cpu/kernels.h"

namespace gs::cpu {
namespace {

constexpr int64_t kHugePageBytes = 2 << 20, kUsualLimit = 256 << 20;

// Huge pages are far fewer to fault in, and to look up.
bool takes_huge_pages(int64_t bytes) { return bytes >= 2 * kHugePageBytes; }

struct Release {
  std::align_val_t alignment;

  void operator()(void* memory) const { ::operator delete(memory, alignment); }
};

using Memory = std::unique_ptr<void, Release>;

Memory fresh_memory(int64_t bytes) {
  const std::align_val_t alignment{size_t(takes_huge_pages(bytes) ? kHugePageBytes : kVectorBytes)};
  Memory memory(::operator new(bytes, alignment), {alignment});
#ifdef MADV_HUGEPAGE
  if (takes_huge_pages(bytes)) madvise(memory.get(), bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

// Eight for each power of two, so that batches of nearly one size share their blocks.
constexpr int kSizeClasses = 64 * 8;

int log2_of_step(int64_t bytes) { return 60 - __builtin_clzll(bytes); }
int64_t size_class(int64_t bytes) { return round_up(bytes, int64_t{1} << log2_of_step(bytes)); }
int number_of_class(int64_t bytes) {
  return 8 * log2_of_step(bytes) + (bytes >> log2_of_step(bytes));
}

std::optional<int64_t> chosen_limit() {
  const char* const setting = std::getenv("GRADSMITH_SPARE_MB");
  if (!setting || !*setting) return std::nullopt;
  std::istringstream text(setting);
  int32_t megabytes = -1;
  if (std::string rest; !(text >> megabytes) || megabytes < 0 || text >> rest) {
    reject("GRADSMITH_SPARE_MB must be a whole number of megabytes, not '", setting, "'");
  }
  return int64_t{megabytes} << 20;
}

class Blocks {
 public:
  // A child process must not inherit a lock that a thread of its parent holds.
  Blocks() {
    const auto unlock = [] { mutex_.unlock(); };
    pthread_atfork([] { mutex_.lock(); }, unlock, unlock);
  }

  std::shared_ptr<void> allocate(int64_t bytes) {
    List taken = take_spare(bytes);
    if (taken.empty()) taken.push_back({fresh_or_reclaimed(bytes), bytes});
    note_use(taken.front().bytes);
    void* const memory = taken.front().memory.get();
    return {memory, [this, taken = std::move(taken)](void*) mutable { keep(taken); }};
  }

 private:
  struct Block {
    Memory memory;
    int64_t bytes;
  };

  // A block goes from list to list, so giving it back cannot fail, and none is freed under the
  // lock.
  using List = std::list<Block>;

  // The smallest that is large enough, unless it is twice that. Of equal ones, the latest is the
  // likeliest to lie in the processor's cache.
  List take_spare(int64_t bytes) {
    List taken;
    const std::lock_guard lock(mutex_);
    auto best = spare_.end();
    for (auto block = spare_.begin(); block != spare_.end(); ++block) {
      const int64_t too_many = best == spare_.end() ? 2 * bytes : best->bytes;
      if (bytes <= block->bytes && block->bytes < too_many) best = block;
      if (block->bytes == bytes) break;
    }
    if (best != spare_.end()) {
      spare_bytes_ -= best->bytes;
      taken.splice(taken.end(), spare_, best);
    } else if (dropped_sizes_[number_of_class(bytes)]) {
      missed_bytes_ += bytes;
    }
    return taken;
  }

  void note_use(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    peak_bytes_ = std::max(peak_bytes_, used_bytes_ += bytes);
  }

  Memory fresh_or_reclaimed(int64_t bytes) {
    try {
      return fresh_memory(bytes);
    } catch (const std::bad_alloc&) {
      trim(0);
      return fresh_memory(bytes);
    }
  }

  void keep(List& taken) {
    int64_t limit;
    {
      const std::lock_guard lock(mutex_);
      const int64_t bytes = taken.front().bytes;
      used_bytes_ -= bytes, spare_bytes_ += bytes;
      // A job that asks again for what was dropped has steps, and may keep what one of them takes.
      // Its blocks do not all fit each other's places, so that is more than it uses at once.
      limit = chosen_limit_.value_or(kUsualLimit + std::min(missed_bytes_, 2 * peak_bytes_));
      spare_.splice(bytes > limit ? spare_.end() : spare_.begin(), taken);
    }
    trim(limit);
  }

  void trim(int64_t limit) {
    List oldest;
    const std::lock_guard lock(mutex_);
    while (spare_bytes_ > limit) {
      spare_bytes_ -= spare_.back().bytes;
      dropped_sizes_.set(number_of_class(spare_.back().bytes));
      oldest.splice(oldest.end(), spare_, std::prev(spare_.end()));
    }
  }

  const std::optional<int64_t> chosen_limit_ = chosen_limit();
  static inline std::mutex mutex_;
  // The latest first.
  List spare_;
  int64_t spare_bytes_ = 0, used_bytes_ = 0, peak_bytes_ = 0, missed_bytes_ = 0;
  std::bitset<kSizeClasses> dropped_sizes_;
};

}  // namespace

std::shared_ptr<void> allocate_aligned(int64_t bytes) {
  if (bytes < kMinKeptBytes) return fresh_memory(bytes);
  // Never destroyed: tensors may outlive the library's statics.
  static auto* const blocks = new Blocks;
  return blocks->allocate(size_class(bytes));
}

}  // namespace gs::cpu
