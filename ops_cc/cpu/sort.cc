// Sorts rows by the bytes of their keys, from the lowest byte up, which keeps ties in order.
#include <cstring>
#include <utility>

#include "cpu/device.h"

namespace gs::cpu {
namespace {

// A shorter row does not repay counting its bytes.
constexpr int64_t kLeastCounted = 64;
constexpr int64_t kSortedInATask = 1 << 12;

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// A number that grows as the key falls.
template <class T>
Bits<T> rank_of(T key) {
  constexpr Bits<T> kSign = ~(~Bits<T>{0} >> 1);
  if constexpr (std::is_integral_v<T>) return ~(Bits<T>(key) ^ kSign);
  if (key != key) return 0;
  Bits<T> bits = 0;
  if (key != 0) std::memcpy(&bits, &key, sizeof(T));
  return bits & kSign ? bits : ~bits ^ kSign;
}

template <class T>
class RowSorter {
 public:
  explicit RowSorter(int64_t length) : entries_(length), spare_(length) {}

  void sort(const T* keys, int64_t* order) {
    const uint32_t length = entries_.size();
    for (uint32_t i = 0; i < length; ++i) entries_[i] = {rank_of(keys[i]), i};
    length < kLeastCounted ? std::sort(entries_.begin(), entries_.end()) : count_and_deal();
    for (uint32_t i = 0; i < length; ++i) order[i] = entries_[i].second;
  }

 private:
  // A rank, and its place.
  using Entry = std::pair<Bits<T>, uint32_t>;

  static uint8_t digit(const Entry& entry, size_t byte) { return entry.first >> 8 * byte; }

  void count_and_deal() {
    uint32_t counts[sizeof(T)][256] = {};
    for (const Entry& entry : entries_) {
#pragma GCC unroll 8
      for (size_t byte = 0; byte < sizeof(T); ++byte) ++counts[byte][digit(entry, byte)];
    }
    for (size_t byte = 0; byte < sizeof(T); ++byte) {
      uint32_t* const next = counts[byte];
      if (next[digit(entries_[0], byte)] == entries_.size()) continue;
      for (uint32_t start = 0, i = 0; i < 256; ++i) start += std::exchange(next[i], start);
      for (const Entry entry : entries_) spare_[next[digit(entry, byte)]++] = entry;
      entries_.swap(spare_);
    }
  }

  std::vector<Entry> entries_, spare_;
};

}  // namespace

void CpuDevice::sort(const SortJob& job) {
  const auto sort_rows = [&](auto zero) {
    using T = decltype(zero);
    for_ranges(job.rows, kSortedInATask / job.length, [&](int64_t begin, int64_t end) {
      RowSorter<T> sorter(job.length);
      for (int64_t first = begin * job.length; first < end * job.length; first += job.length) {
        sorter.sort(static_cast<const T*>(job.keys.data) + first, job.order + first);
      }
    });
  };
  job.keys.dtype == DType::kInt64 ? sort_rows(int64_t{})
                                  : with_compute_type(job.keys.dtype, sort_rows);
}

}  // namespace gs::cpu
