// A reduction folds each block, adds the blocks of a segment in a cascade, and finishes with a
// second pass over the segments. All three cuts depend on the shape alone.
#include "cpu/blocks.h"
#include "cpu/device.h"

namespace gs::cpu {
namespace {

constexpr int64_t kFanIn = 16;
constexpr int64_t kMaxSegmentBlocks = kFanIn * kFanIn;

constexpr Formula kCombine[] = {kFormula<math::Add>, kFormula<math::Maximum>,
                                kFormula<math::Minimum>};

template <class T>
class Reducer {
 public:
  Reducer(const Variant& variant, const ReduceJob& job)
      : variant_(variant),
        kernels_(kernels_for<T>(variant)),
        job_(job),
        sums_squares_(job.fold == Fold::kSum && job.result.formula == kFormula<math::Square>),
        pace_(std::max(job.inner, kBlock<T>)),
        reader_(variant, job.operands, pace_) {}

  // For groups of [length, inner] so small that a block holds at least one.
  void reduce_groups(int64_t begin, int64_t end) {
    const int64_t group = job_.length * job_.inner, step = kBlock<T> / group;
    for (; begin < end; begin += step) {
      const int64_t groups = std::min(step, end - begin);
      fold(evaluate(begin * group, groups * group), groups, job_.length, job_.inner, total_.values);
      finish(groups * job_.inner, job_.result, begin * job_.inner, job_.divisor);
    }
  }

  // Folds the rows [begin, end) of `width` values each, which start at `first` and lie `inner`
  // apart.
  void reduce_segment(int64_t first, int64_t begin, int64_t end, int64_t width, int64_t step) {
    for (int64_t run = begin; run < end; run += kFanIn * step) {
      T* partial = run == begin ? total_.values : partial_.values;
      for (int64_t row = run; row < std::min(end, run + kFanIn * step); row += step) {
        const int64_t rows = std::min(step, end - row);
        const T* values = evaluate(first + row * job_.inner, rows * width);
        const bool is_folded = rows > 1 || row == run;
        if (is_folded) {
          T* folded = row == run ? partial : folded_.values;
          fold(values, 1, rows, width, folded);
          values = folded;
        }
        if (row != run) combine(partial, values, width, sums_squares_ && !is_folded);
      }
      if (run != begin) combine(total_.values, partial, width);
    }
  }

  void finish(int64_t count, const Result& result, int64_t at, double divisor) {
    if (divisor != 1) {
      for (int64_t i = 0; i < count; ++i) total_.values[i] /= static_cast<T>(divisor);
    }
    write(variant_, total_.values, count, result, at);
  }

 private:
  const T* evaluate(int64_t begin, int64_t count) {
    reader_.seek(begin, count);
    return reader_.evaluate(sums_squares_ ? kIdentity : job_.result.formula, values_.values);
  }

  void fold(const T* values, int64_t groups, int64_t length, int64_t width, T* out) const {
    const auto fold =
        sums_squares_ ? kernels_.sum_squares : kernels_.folds[static_cast<int>(job_.fold)];
    fold(values, groups, length, width, out);
  }

  void combine(T* total, const T* values, int64_t width, bool squares = false) const {
    const Stream<T> inputs[] = {{total, false, 0}, {values, false, pace_ * int64_t{sizeof(T)}}};
    if (squares) {
      kernels_.add_squares(inputs, total, width);
    } else if (width == 1) {
      *total = gs::combine(job_.fold, *total, *values);
    } else {
      apply(kernels_, kCombine[static_cast<int>(job_.fold)], inputs, total, width);
    }
  }

  const Variant& variant_;
  const Kernels<T>& kernels_;
  const ReduceJob& job_;
  const bool sums_squares_;
  const int64_t pace_;
  BlockReader<T> reader_;
  Block<T> values_, folded_, partial_, total_;
};

}  // namespace

template <class T>
void CpuDevice::reduce_as(const ReduceJob& job) {
  const int64_t group = job.length * job.inner;
  if (group <= kBlock<T>) {
    const int64_t step = kBlock<T> / group;
    return for_ranges(
        job.outer, step * (kTaskElements / kBlock<T>),
        [&](int64_t begin, int64_t end) { Reducer<T>(variant_, job).reduce_groups(begin, end); });
  }

  const int64_t width = std::min(job.inner, kBlock<T>), strips = ceil_div(job.inner, width);
  const int64_t step = kBlock<T> / width;
  // Short segments while there are few results, so that there are tasks for every thread.
  const int64_t segment =
      step * (job.outer * strips < 64 ? kMaxSegmentBlocks / 4 : kMaxSegmentBlocks);
  const int64_t segments = ceil_div(job.length, segment);

  std::shared_ptr<void> partial;
  if (segments > 1) partial = allocate(job.outer * segments * job.inner * sizeof(T));
  const Result result = partial ? Result{kIdentity, partial.get(), kDType<T>} : job.result;

  const int64_t per_task = kTaskElements / (std::min(segment, job.length) * width);
  for_ranges(job.outer * segments * strips, per_task, [&](int64_t begin, int64_t end) {
    Reducer<T> reducer(variant_, job);
    for (int64_t item = begin; item < end; ++item) {
      const int64_t column = item % strips * width, columns = std::min(width, job.inner - column);
      const int64_t slot = item / strips, row = slot % segments * segment;
      reducer.reduce_segment(slot / segments * group + column, row,
                             std::min(job.length, row + segment), columns, step);
      reducer.finish(columns, result, slot * job.inner + column, partial ? 1 : job.divisor);
    }
  });
  if (partial) reduce_as<T>(second_pass(job, partial.get(), segments));
}

void CpuDevice::reduce(const ReduceJob& job) {
  with_compute_type(job.operands.compute, [&](auto zero) { reduce_as<decltype(zero)>(job); });
}

}  // namespace gs::cpu
