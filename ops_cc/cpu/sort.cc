// Sorts rows by the bytes of their keys, from the lowest byte up, which keeps ties in order. A row
// of a few sorted runs is merged instead.
#include <cstring>
#include <utility>

#include "cpu/device.h"
#include "cpu/memory.h"

namespace gs::cpu {
namespace {

// A shorter row does not repay counting its bytes.
constexpr int64_t kLeastCounted = 128;
constexpr size_t kMostRuns = 4;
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
  explicit RowSorter(int64_t length)
      : length_(length),
        memory_(allocate_aligned(2 * length * sizeof(Entry))),
        entries_(static_cast<Entry*>(memory_.get())),
        spare_(entries_ + length) {}

  void sort(const T* keys, int64_t* order) {
    for (uint32_t i = 0; i < length_; ++i) entries_[i] = {rank_of(keys[i]), i};
    if (length_ < kLeastCounted) {
      std::sort(entries_, entries_ + length_);
    } else if (!merge_runs()) {
      count_and_deal();
    }
    for (uint32_t i = 0; i < length_; ++i) order[i] = entries_[i].second;
  }

 private:
  // A rank, and its place.
  using Entry = std::pair<Bits<T>, uint32_t>;

  static bool is_before(const Entry& a, const Entry& b) { return a.first < b.first; }

  // False if there are too many.
  bool merge_runs() {
    uint32_t ends[kMostRuns + 1] = {0};
    size_t runs = 0;
    for (; ends[runs] < length_; ++runs) {
      if (runs == kMostRuns) return false;
      const Entry* end = std::is_sorted_until(entries_ + ends[runs], entries_ + length_, is_before);
      ends[runs + 1] = end - entries_;
    }
    for (size_t run = 1; run < runs; ++run) {
      std::copy_n(entries_, ends[run], spare_);
      // The result never overtakes the later run, and what is left of that is in its place.
      const Entry *earlier = spare_, *later = entries_ + ends[run];
      for (Entry* to = entries_; to < later; ++to) {
        const bool takes_later = later < entries_ + ends[run + 1] && is_before(*later, *earlier);
        *to = *(takes_later ? later : earlier);
        later += takes_later, earlier += !takes_later;
      }
    }
    return true;
  }

  void count_and_deal() {
    Bits<T> varying = 0;
    for (uint32_t i = 0; i < length_; ++i) varying |= entries_[i].first ^ entries_[0].first;
    for (size_t shift = 0; shift < 8 * sizeof(T); shift += 8) {
      if (uint8_t(varying >> shift)) deal_by(shift);
    }
  }

  // Each quarter of the row has counters of its own, so that equal bytes need not wait for one.
  void deal_by(size_t shift) {
    constexpr uint32_t kParts = 4;
    uint32_t next[256][kParts] = {};
    const uint32_t share = length_ / kParts;
    const auto for_each_entry = [&, entries = entries_, length = length_](auto visit) {
      const auto take = [&](uint32_t i, uint32_t part) {
        visit(entries[i], next[uint8_t(entries[i].first >> shift)][part]);
      };
      for (uint32_t i = 0; i < share; ++i) {
#pragma GCC unroll 4
        for (uint32_t part = 0; part < kParts; ++part) take(part * share + i, part);
      }
      for (uint32_t i = kParts * share; i < length; ++i) take(i, kParts - 1);
    };
    for_each_entry([](const Entry&, uint32_t& count) { ++count; });
    uint32_t start = 0;
    for (auto& counts : next) {
      for (uint32_t& count : counts) start += std::exchange(count, start);
    }
    for_each_entry([to = spare_](const Entry& entry, uint32_t& place) { to[place++] = entry; });
    std::swap(entries_, spare_);
  }

  const uint32_t length_;
  const std::shared_ptr<void> memory_;
  Entry *entries_, *spare_;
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
