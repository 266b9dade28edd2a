// The scratch memory of one call on a GPU.
#pragma once

#include <map>

#include "gpu.h"

namespace gs::cuda {

// XLA frees nothing until a call ends, so a block that is done with serves later jobs of about its
// size. Those come after it on the stream.
class Scratch {
 public:
  explicit Scratch(Allocator allocator) : allocator_(std::move(allocator)) {}

  std::shared_ptr<void> allocate(int64_t bytes) {
    const auto fitting = blocks_.lower_bound(bytes), too_large = blocks_.upper_bound(2 * bytes);
    if (const auto block = std::find_if(fitting, too_large, is_free); block != too_large) {
      return block->second;
    }
    release(blocks_.lower_bound(bytes / 2), fitting);  // The new block will serve in their place.
    try {
      return blocks_.emplace(bytes, allocator_(bytes))->second;
    } catch (const std::bad_alloc&) {
      release(blocks_.begin(), blocks_.end());
      return blocks_.emplace(bytes, allocator_(bytes))->second;
    }
  }

 private:
  using Blocks = std::multimap<int64_t, std::shared_ptr<void>>;

  static bool is_free(const Blocks::value_type& block) { return block.second.use_count() == 1; }

  void release(Blocks::iterator block, Blocks::iterator end) {
    while (block != end) block = is_free(*block) ? blocks_.erase(block) : std::next(block);
  }

  Allocator allocator_;
  Blocks blocks_;
};

}  // namespace gs::cuda
