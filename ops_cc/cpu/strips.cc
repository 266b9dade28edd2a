// Takes a strip of rows through many nests and products, while it is in cache.
#include <map>
#include <utility>

#include "cpu/panels.h"

namespace gs::cpu {
namespace {

using Role = StripsJob::Role;

// What the private buffers of a strip should stay within.
constexpr int64_t kCacheBytes = 128 << 10;

template <class T>
class Strips {
 public:
  Strips(const Kernels<T>& kernels, const StripsJob& job)
      : kernels_(kernels), job_(job), packer_(kernels) {
    const int64_t fitting = kCacheBytes / std::max<int64_t>(job.private_row_bytes, 1);
    strip_rows_ = std::clamp(fitting - fitting % kStripRows, 2 * kStripRows, kMaxStripRows);
    std::map<std::pair<int64_t, bool>, RightFactor<T>> packed;
    for (const auto& step : job.steps) {
      RightFactor<T>& weights = weights_.emplace_back();
      if (step.code || step.sums_rows) continue;
      const auto [entry, is_new] = packed.try_emplace({step.buffers[2], step.transposes_weights});
      if (is_new) entry->second = pack(step);
      weights = entry->second;
    }
    for (const auto& buffer : job.buffers) {
      if (buffer.role == Role::kTotal) total_bytes_ += buffer.bytes;
    }
  }

  void run(int64_t segment, Frame frame) const {
    const int64_t private_bytes = job_.private_row_bytes * strip_rows_;
    const auto memory = allocate_aligned(private_bytes + total_bytes_);
    char* const start = static_cast<char*>(memory.get());
    std::vector<char*> places(job_.buffers.size());
    const int64_t begin = segment * job_.segment_rows;
    const int64_t end = std::min(job_.rows, begin + job_.segment_rows);
    for (int64_t first = begin; first < end; first += strip_rows_) {
      const int64_t rows = frame.lengths[job_.counter] = std::min(strip_rows_, end - first);
      for (size_t i = 0; i < places.size(); ++i) {
        const auto [role, data, bytes, offset] = job_.buffers[i];
        const int64_t before = role == Role::kCut ? first : role == Role::kTotal ? segment : 0;
        places[i] = role == Role::kPrivate ? start + offset * strip_rows_
                                           : static_cast<char*>(data) + before * bytes;
      }
      for (size_t i = 0; i < job_.steps.size(); ++i) {
        const Strip strip{places.data(), rows, first > begin};
        job_.steps[i].code ? run_nest(job_.steps[i], strip, frame, start + private_bytes)
                           : multiply(job_.steps[i], strip, weights_[i]);
      }
    }
  }

 private:
  struct Strip {
    char* const* places;
    int64_t rows;
    // Whether the totals hold those of earlier strips.
    bool adds;

    T* operator[](int64_t buffer) const { return reinterpret_cast<T*>(places[buffer]); }
  };

  RightFactor<T> pack(const StripsJob::Step& product) {
    const T* w = static_cast<const T*>(job_.buffers[product.buffers[2]].data);
    const Strided<T> weights = product.transposes_weights ? Strided<T>{w, 1, product.inputs}
                                                          : Strided<T>{w, product.outputs, 1};
    return packer_.pack(weights, product.inputs, product.outputs);
  }

  void multiply(const StripsJob::Step& product, Strip strip, RightFactor<T> weights) const {
    const auto& buffers = product.buffers;
    T* const result = strip[buffers[0]];
    if (!product.sums_rows) {
      return multiply_in_cache(kernels_, {strip[buffers[1]], product.inputs, 1}, strip.rows,
                               weights, result, buffers.size() > 3 ? strip[buffers[3]] : nullptr);
    }
    for (size_t i = 1; i < buffers.size(); i += 2) {
      multiply_in_cache(kernels_, {strip[buffers[i]], 1, product.inputs}, product.inputs,
                        {strip[buffers[i + 1]], strip.rows, product.outputs}, result,
                        strip.adds || i > 1 ? result : nullptr);
    }
  }

  // A nest overwrites its totals, so those of a later strip go by way of `spare`.
  void run_nest(const StripsJob::Step& nest, Strip strip, Frame& frame, char* spare) const {
    const auto for_slots = [&](auto visit) {
      char* next = spare;
      for (size_t slot = 0; slot < nest.buffers.size(); ++slot) {
        const auto& buffer = job_.buffers[nest.buffers[slot]];
        const bool is_added = strip.adds && buffer.role == Role::kTotal;
        visit(slot, strip.places[nest.buffers[slot]], is_added ? next : nullptr, buffer.bytes);
        if (is_added) next += buffer.bytes;
      }
    };
    for_slots([&](size_t slot, char* own, char* other, int64_t) {
      frame.buffers[slot] = other ? other : own;
    });
    frame.segment_length = nest.sweep.of(strip.rows);
    if (const int64_t items = nest.items.of(strip.rows); items > 0) {
      reinterpret_cast<CpuNest>(nest.code)(frame, 0, items, 0);
    }
    for_slots([&](size_t, char* own, char* other, int64_t bytes) {
      if (!other) return;
      add_into(kernels_, reinterpret_cast<T*>(other), bytes / sizeof(T), reinterpret_cast<T*>(own),
               true);
    });
  }

  const Kernels<T>& kernels_;
  const StripsJob& job_;
  Packer<T> packer_;
  // For each step.
  std::vector<RightFactor<T>> weights_;
  int64_t strip_rows_, total_bytes_ = 0;
};

}  // namespace

void CpuDevice::run_strips(const StripsJob& job, Frame& frame) {
  frame.watch = &interruption_;
  with_compute_type(job.dtype, [&](auto zero) {
    const Strips strips(kernels_for<decltype(zero)>(variant_), job);
    parallel_for(job.segments, [&](int64_t segment) { strips.run(segment, frame); });
  });
}

}  // namespace gs::cpu
