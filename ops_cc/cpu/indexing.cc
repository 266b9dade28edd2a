#include <cstring>

#include "cpu/device.h"

namespace gs::cpu {
namespace {

constexpr int64_t kStripWidth = 64;

template <class T, class Index>
void gather_rows(const IndexJob& job, const T* fill, int64_t begin, int64_t end) {
  const int64_t inner = job.inner, size = job.size;
  T* out = static_cast<T*>(job.picks) + begin * inner;
  for (int64_t slice = begin / job.count, j = begin % job.count; begin < end; ++slice, j = 0) {
    const Index* indices = static_cast<const Index*>(job.indices) + slice / job.outer * job.count;
    const T* table = static_cast<const T*>(job.table) + slice * size * inner;
    for (; j < job.count && begin < end; ++j, ++begin, out += inner) {
      if (!in_range(indices[j], size)) {
        std::fill_n(out, inner, *fill);
      } else if (inner == 1) {
        *out = table[indices[j]];
      } else {
        std::memcpy(out, table + indices[j] * inner, inner * sizeof(T));
      }
    }
  }
}

// Adds `width` columns of one slice, in the order of the indices. `lost` is null, or has room for
// what rounding takes from each sum.
template <class T, class Index>
void scatter_strip(const IndexJob& job, int64_t slice, int64_t column, int64_t width, T* lost) {
  const Index* indices = static_cast<const Index*>(job.indices) + slice / job.outer * job.count;
  const T* picks = static_cast<const T*>(job.picks) + slice * job.count * job.inner + column;
  T* table = static_cast<T*>(job.table) + slice * job.size * job.inner + column;
  if (lost) std::fill_n(lost, job.size * width, 0);
  for (int64_t j = 0; j < job.count; ++j) {
    if (!in_range(indices[j], job.size)) continue;
    const T* update = picks + j * job.inner;
    T* sum = table + indices[j] * job.inner;
    if (!lost) {
      for (int64_t i = 0; i < width; ++i) sum[i] += update[i];
      continue;
    }
    T* carry = lost + indices[j] * width;
    for (int64_t i = 0; i < width; ++i) {
      const auto [high, low] = math::exact_sum(sum[i], update[i] + carry[i]);
      sum[i] = high;
      carry[i] = low == low ? low : 0;  // An infinite sum has no remainder.
    }
  }
}

}  // namespace

void CpuDevice::gather(const IndexJob& job, const void* fill) {
  with_storage_type(job.dtype, [&](auto element) {
    with_index_type(job.index_type, [&](auto index) {
      using T = decltype(element);
      for_ranges(job.batches * job.outer * job.count, kTaskElements / job.inner,
                 [&](int64_t begin, int64_t end) {
                   gather_rows<T, decltype(index)>(job, static_cast<const T*>(fill), begin, end);
                 });
    });
  });
}

// A task owns whole columns of the table, so no two write to the same place.
void CpuDevice::scatter_add(const IndexJob& job) {
  const int64_t width = std::min(job.inner, kStripWidth), strips = ceil_div(job.inner, width);
  with_compute_type(job.dtype, [&](auto element) {
    with_index_type(job.index_type, [&](auto index) {
      using T = decltype(element);
      for_ranges(job.batches * job.outer * strips, kTaskElements / (job.count * width),
                 [&](int64_t begin, int64_t end) {
                   const auto lost = job.count > kPlainSumLength
                                         ? allocate(job.size * width * sizeof(T))
                                         : nullptr;
                   for (int64_t item = begin; item < end; ++item) {
                     const int64_t column = item % strips * width;
                     scatter_strip<T, decltype(index)>(job, item / strips, column,
                                                       std::min(width, job.inner - column),
                                                       static_cast<T*>(lost.get()));
                   }
                 });
    });
  });
}

std::optional<int64_t> CpuDevice::find_out_of_range(const Tensor& indices, int64_t size) {
  std::optional<int64_t> found;
  with_index_type(indices.dtype, [&](auto zero) {
    const auto *begin = static_cast<const decltype(zero)*>(indices.data),
               *end = begin + indices.size();
    const auto* bad =
        std::find_if(begin, end, [&](int64_t index) { return !in_range(index, size); });
    if (bad != end) found = *bad;
  });
  return found;
}

}  // namespace gs::cpu
