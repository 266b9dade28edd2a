// The host's memory, for results and for scratch.
//
// The C library gives a large block back to the system soon after it is freed, and faulting its
// pages in again takes longer than most ops do. So we keep some blocks for the next call.
#pragma once

#include <cstdint>
#include <memory>

namespace gs::cpu {

// The C library keeps smaller blocks itself.
inline constexpr int64_t kMinKeptBytes = 128 << 10;

// It suits any vector, and is not cleared.
std::shared_ptr<void> allocate_aligned(int64_t bytes);

}  // namespace gs::cpu
