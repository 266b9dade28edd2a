// Takes a strip of rows through many nests and products, and loops of them, while it is in cache.
#include <map>
#include <mutex>
#include <utility>

#include "cpu/contraction.h"
#include "cpu/panels.h"

namespace gs::cpu {
namespace {

using Role = StripsJob::Role;

// What the private buffers of a strip should stay within.
constexpr int64_t kCacheBytes = 128 << 10;

// Adds the products a.T b of many steps to a total. It gathers their rows first, since a product
// of a few rows would spend its time on reading and writing the total.
template <class T>
class RowSum {
 public:
  RowSum(const Kernels<T>& kernels, const StripsJob::Product& product, T* total)
      : kernels_(kernels),
        inputs_(product.inputs),
        outputs_(product.outputs),
        total_(total),
        memory_(allocate_aligned(kRows * (inputs_ + outputs_) * sizeof(T))),
        b_(static_cast<T*>(memory_.get())),
        a_(b_ + kRows * outputs_) {}

  void add(const T* a, const T* b, int64_t rows) {
    for (int64_t row = 0, taken; row < rows; row += taken) {
      taken = std::min(rows - row, kRows - held_);
      std::copy_n(a + row * inputs_, taken * inputs_, a_ + held_ * inputs_);
      std::copy_n(b + row * outputs_, taken * outputs_, b_ + held_ * outputs_);
      if ((held_ += taken) == kRows) flush();
    }
  }

  void flush() {
    if (held_ == 0) return;
    multiply_in_cache(kernels_, {a_, 1, inputs_}, inputs_, {b_, held_, outputs_}, total_, total_);
    held_ = 0;
  }

 private:
  static constexpr int64_t kRows = 2 * kStripRows;

  const Kernels<T>& kernels_;
  const int64_t inputs_, outputs_;
  T* const total_;
  const std::shared_ptr<void> memory_;
  T *const b_, *const a_;
  int64_t held_ = 0;
};

// What all segments share.
template <class T>
struct Preparation {
  Preparation(const Kernels<T>& kernels, const StripsJob& job)
      : kernels(kernels), job(job), packer(kernels), weights(job.steps.size()) {
    const int64_t fitting = kCacheBytes / std::max<int64_t>(job.private_row_bytes, 1);
    strip_rows = std::clamp(fitting > kStripRows ? fitting - fitting % kStripRows : fitting,
                            job.least_strip_rows, kMaxStripRows);
    strip_rows = std::min(strip_rows, round_up(job.segment_rows, kVectorBytes / sizeof(float)));
    lay_out_weights();
    for (const auto& buffer : job.buffers) {
      total_starts.push_back(total_bytes);
      if (buffer.is_total()) total_bytes += round_up(buffer.bytes, kVectorBytes);
    }
    copies = allocate_aligned(total_bytes * std::max<int64_t>(job.segments - 1, 0));
  }

  // The first segment has the total itself.
  T* total_of(int64_t segment, size_t buffer) const {
    if (segment == 0) return static_cast<T*>(job.buffers[buffer].data);
    const int64_t start = (segment - 1) * total_bytes + total_starts[buffer];
    return static_cast<T*>(copies.get()) + start / sizeof(T);
  }

  // A thread that meets them only once packs them for itself, and spares the trip from another
  // core.
  void lay_out_weights() {
    const auto repeats = [](const auto& step) {
      return std::holds_alternative<StripsJob::Repeat>(step);
    };
    const bool are_reused =
        job.segment_rows > strip_rows || std::any_of(job.steps.begin(), job.steps.end(), repeats);
    std::map<std::pair<int64_t, bool>, RightFactor<T>> packed;
    for (size_t i = 0; i < weights.size(); ++i) {
      const auto* product = std::get_if<StripsJob::Product>(&job.steps[i]);
      if (!product || product->sums_rows) continue;
      const int64_t buffer = product->buffers[2];
      RightFactor<T>& factor = weights[i];
      factor = {static_cast<const T*>(job.buffers[buffer].data), product->inputs, product->outputs,
                product->transposes_weights ? factor.kByColumns : factor.kByRows};
      if (!are_reused) continue;
      const auto [entry, is_new] = packed.try_emplace({buffer, product->transposes_weights});
      if (is_new) entry->second = packer.reserve(factor.strided(), factor.rows, factor.columns);
      factor = entry->second;
    }
  }

  struct Contracting {
    std::unique_ptr<Contractor<T>> contractor;
    ContractedAxis rows;
  };

  const Contracting& contracting(const StripsJob::Contraction& step, int64_t rows) const {
    const std::lock_guard lock(mutex);
    auto known = contractors.find({&step, rows});
    if (known == contractors.end()) {
      const ContractedAxes axes = step.axes(rows);
      Contracting made{Contractor<T>::of(kernels, axes, step.keeps_ties), axes[step.row_axis]};
      known = contractors.emplace(std::pair(&step, rows), std::move(made)).first;
    }
    return known->second;
  }

  const Kernels<T>& kernels;
  const StripsJob& job;
  Packer<T> packer;
  // For each step.
  std::vector<RightFactor<T>> weights;
  int64_t strip_rows, total_bytes = 0;
  // Each later segment has a copy of all totals, and each buffer its place in that.
  std::shared_ptr<void> copies;
  std::vector<int64_t> total_starts;
  // By the step and the number of rows. The first task that needs one makes it.
  mutable std::map<std::pair<const StripsJob::Contraction*, int64_t>, Contracting> contractors;
  mutable std::mutex mutex;
};

// The work of one task.
template <class T>
class Segment {
 public:
  Segment(const Preparation<T>& shared, int64_t number, const Lengths& lengths, const Frame& frame)
      : shared_(shared), job_(shared.job), number_(number), lengths_(lengths), frame_(frame) {
    const int64_t private_bytes = job_.private_row_bytes * shared.strip_rows;
    memory_ = allocate_aligned(private_bytes + shared.total_bytes);
    char* const start = static_cast<char*>(memory_.get());
    spare_ = start + private_bytes;
    places_.reserve(job_.buffers.size());
    for (const auto& buffer : job_.buffers) {
      void* place = buffer.is_total() ? shared.total_of(number, places_.size()) : buffer.data;
      if (buffer.role == Role::kPrivate) place = start + buffer.start * shared.strip_rows;
      if (buffer.role == Role::kRunningTotal && number > 0) std::memset(place, 0, buffer.bytes);
      places_.push_back(static_cast<char*>(place));
    }
  }

  void run() {
    const int64_t begin = number_ * job_.segment_rows;
    const int64_t end = std::min(job_.rows, begin + job_.segment_rows);
    for (first_ = begin; first_ < end; first_ += shared_.strip_rows) {
      rows_ = lengths_[job_.counter] = std::min(shared_.strip_rows, end - first_);
      lengths_[job_.first] = first_;
      adds_ = first_ > begin;
      run(0, job_.steps.size());
    }
    for (auto& [_, sum] : sums_) sum.flush();
  }

 private:
  void run(size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      if (const auto* nest = std::get_if<StripsJob::Nest>(&job_.steps[i])) {
        run_nest(*nest);
      } else if (const auto* product = std::get_if<StripsJob::Product>(&job_.steps[i])) {
        product->sums_rows ? sum_rows(*product) : apply(*product, shared_.weights[i]);
      } else if (const auto* contraction = std::get_if<StripsJob::Contraction>(&job_.steps[i])) {
        contract(*contraction);
      } else {
        const auto& repeat = std::get<StripsJob::Repeat>(job_.steps[i]);
        for (const int64_t position : repeat.positions(lengths_)) {
          frame_.watch->check();
          lengths_[repeat.counter] = position;
          run(i + 1, repeat.end);
        }
        i = repeat.end - 1;
      }
    }
  }

  T* whole(int64_t buffer) const { return reinterpret_cast<T*>(places_[buffer]); }

  // The rows of this strip, in a matrix of this width.
  T* own_rows(int64_t buffer, int64_t width) const {
    return whole(buffer) + (job_.buffers[buffer].role == Role::kPrivate ? 0 : first_ * width);
  }

  void apply(const StripsJob::Product& product, RightFactor<T> weights) const {
    const auto& [buffers, inputs, outputs] =
        std::tie(product.buffers, product.inputs, product.outputs);
    multiply_in_cache(shared_.kernels, {own_rows(buffers[1], inputs), inputs, 1}, rows_, weights,
                      own_rows(buffers[0], outputs),
                      buffers.size() > 3 ? whole(buffers[3]) : nullptr);
  }

  void sum_rows(const StripsJob::Product& product) {
    const auto& [buffers, inputs, outputs] =
        std::tie(product.buffers, product.inputs, product.outputs);
    T* const total = whole(buffers[0]);
    for (size_t i = 1; i < buffers.size(); i += 2) {
      const T *a = own_rows(buffers[i], inputs), *b = own_rows(buffers[i + 1], outputs);
      if (product.accumulates) {
        sums_.try_emplace(total, shared_.kernels, product, total).first->second.add(a, b, rows_);
      } else {
        multiply_in_cache(shared_.kernels, {a, 1, inputs}, inputs, {b, rows_, outputs}, total,
                          adds_ || i > 1 ? total : nullptr);
      }
    }
  }

  void contract(const StripsJob::Contraction& contraction) {
    const auto& buffers = contraction.buffers;
    const auto& [contractor, rows] = shared_.contracting(contraction, rows_);
    contractor->run(0, contractor->blocks(), own_rows(buffers[0], rows.result),
                    own_rows(buffers[1], rows.left), own_rows(buffers[2], rows.right),
                    adds_ && job_.buffers[buffers[0]].is_total());
  }

  // A nest overwrites its totals, so those of a later strip go by way of spare memory.
  void run_nest(const StripsJob::Nest& nest) {
    const auto for_slots = [&](auto visit) {
      char* next = spare_;
      for (size_t slot = 0; slot < nest.buffers.size(); ++slot) {
        const auto& buffer = job_.buffers[nest.buffers[slot]];
        const bool is_added = adds_ && buffer.is_total();
        visit(slot, places_[nest.buffers[slot]], is_added ? next : nullptr, buffer.bytes);
        if (is_added) next += buffer.bytes;
      }
    };
    for_slots([&](size_t slot, char* own, char* other, int64_t) {
      frame_.buffers[slot] = other ? other : own;
    });
    lengths_into(frame_.lengths, nest.lengths, lengths_);
    frame_.segment_length = nest.sweep.of(rows_);
    if (const int64_t items = nest.items.of(rows_); items > 0) {
      reinterpret_cast<CpuNest>(nest.code)(frame_, 0, items, 0);
    }
    for_slots([&](size_t, char* own, char* other, int64_t bytes) {
      if (!other) return;
      add_into(shared_.kernels, reinterpret_cast<T*>(other), bytes / sizeof(T),
               reinterpret_cast<T*>(own), true);
    });
  }

  const Preparation<T>& shared_;
  const StripsJob& job_;
  const int64_t number_;
  Lengths lengths_;
  Frame frame_;
  std::shared_ptr<void> memory_;
  char* spare_;
  std::vector<char*> places_;
  std::map<T*, RowSum<T>> sums_;
  // The strip at hand, and whether the totals hold those of earlier ones.
  int64_t first_, rows_;
  bool adds_;
};

}  // namespace

void CpuDevice::run_strips(const StripsJob& job, const Lengths& lengths, Frame& frame) {
  frame.watch = &interruption_;
  with_compute_type(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Preparation shared(kernels_for<T>(variant_), job);
    pack(shared.packer);
    parallel_for(job.segments,
                 [&](int64_t number) { Segment(shared, number, lengths, frame).run(); });
    for (size_t i = 0; i < job.buffers.size(); ++i) {
      const auto& buffer = job.buffers[i];
      if (buffer.role == Role::kTotal && job.segments == 0)
        fill(buffer.data, nullptr, buffer.bytes);
      if (!buffer.is_total() || job.segments < 2) continue;
      const auto merge = [&](int64_t begin, int64_t end) {
        for (int64_t segment = 1; segment < job.segments; ++segment) {
          add_into(shared.kernels, shared.total_of(segment, i) + begin, end - begin,
                   shared.total_of(0, i) + begin, true);
        }
      };
      for_ranges(buffer.bytes / sizeof(T), round_up(kTaskElements / job.segments + 1, kVectorBytes),
                 merge);
    }
  });
}

}  // namespace gs::cpu
