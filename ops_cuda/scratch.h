// The scratch memory of one call on a GPU.
#pragma once

#include <map>

#include "gpu.h"

namespace gs::cuda {

// XLA frees nothing until a call ends, so a block that is done with serves later jobs of its size.
// Those come after it on the stream.
class Scratch {
 public:
  explicit Scratch(Allocator allocator) : allocator_(std::move(allocator)) {}

  std::shared_ptr<void> allocate(int64_t bytes) {
    const auto [first, end] = blocks_.equal_range(bytes);
    if (const auto block = std::find_if(first, end, is_free); block != end) return block->second;
    try {
      return blocks_.emplace(bytes, allocator_(bytes))->second;
    } catch (const std::bad_alloc&) {
      for (auto block = blocks_.begin(); block != blocks_.end();) {
        block = is_free(*block) ? blocks_.erase(block) : std::next(block);
      }
      return blocks_.emplace(bytes, allocator_(bytes))->second;
    }
  }

 private:
  using Blocks = std::multimap<int64_t, std::shared_ptr<void>>;

  static bool is_free(const Blocks::value_type& block) { return block.second.use_count() == 1; }

  Allocator allocator_;
  Blocks blocks_;
};

}  // namespace gs::cuda
