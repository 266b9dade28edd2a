// A narrow network. A block of rows goes through all its layers, and back, while it is in cache.
//
// Inside a block the rows run along the lanes, so that no width leaves a vector part empty. Each
// layer's inputs end in a feature of ones, which makes its bias one more row of its weights.
#include "cpu/blocks.h"
#include "cpu/device.h"

namespace gs::cpu {
namespace {

// Calls visit(first, size) on parts of nearly equal sizes: a small tile at the end would be slow.
template <class Visit>
void for_even_parts(int count, int most, const Visit& visit) {
  const int parts = (count + most - 1) / most, size = count / parts, larger = count % parts;
  for (int i = 0; i < parts; ++i) visit(i * size + std::min(i, larger), size + (i < larger));
}

template <class T>
class Network {
 public:
  Network(const Kernels<T>& kernels, const NetworkJob& job) : kernels_(kernels), job_(job) {
    int64_t features = kMaxNetworkWidth, parameters = 0;
    for (int i = 0; i <= job.layers; ++i) features += 2 * (job.widths[i] + 1);
    part_size_ = features * kRows;
    memory_ = CpuDevice::allocate_aligned(job.parts * part_size_ * sizeof(T));
    spare_ = static_cast<T*>(memory_.get());
    T* next = spare_ + kMaxNetworkWidth * kRows;
    for (int i = 0; i <= job.layers; ++i) {
      const int64_t width = job.widths[i];
      stages_[i] = {width, parameters, next, next + (width + 1) * kRows};
      next += 2 * (width + 1) * kRows;
      if (i < job.layers) parameters += job.parameters_of(i);
    }
  }

  void run(int64_t segment) {
    const int64_t begin = segment * job_.segment_rows;
    const int64_t end = std::min(job_.rows, begin + job_.segment_rows);
    for (first_ = begin; first_ < end; first_ += kRows) {
      rows_ = std::min(kRows, end - first_);
      if (stride_ != padded(rows_)) set_stride(padded(rows_));
      forward();
      if (job_.upstream) backward(segment, /*adds=*/first_ > begin);
    }
  }

 private:
  static constexpr int64_t kRows = kMaxTileVectors * kVectorBytes / sizeof(T);

  // The features between two layers. Their slopes are replaced by their gradients on the way back.
  struct Stage {
    int64_t width, parameters_offset;
    T *values, *slopes;
  };

  struct Left {
    const T* values;
    int64_t row_stride, depth_stride;
  };

  const T* weights_after(const Stage& stage) const {
    return static_cast<const T*>(job_.parameters) + stage.parameters_offset;
  }

  // Calls visit(its number, its offset in memory) for each part of a jet.
  template <class Visit>
  void for_parts(const Visit& visit) const {
    for (int part = 0; part < job_.parts; ++part) visit(part, part * part_size_);
  }

  // A jet's further parts are derivatives, which the bias does not enter.
  void set_stride(int64_t stride) {
    stride_ = stride;
    for (int i = 0; i < job_.layers; ++i) {
      T* const ones = stages_[i].values + stages_[i].width * stride;
      for_parts([&](int part, int64_t at) { std::fill_n(ones + at, stride, T(part == 0)); });
    }
  }

  void forward() {
    read(job_.x, stages_[0].width, stages_[0].values);
    for (int i = 0; i < job_.layers; ++i) {
      const Stage &in = stages_[i], &out = stages_[i + 1];
      const bool is_last = i + 1 == job_.layers;
      if (is_last && job_.upstream) return;
      for_parts([&](int, int64_t at) {
        multiply({weights_after(in), 1, out.width}, in.values + at, out.width, in.width + 1,
                 stride_, out.values + at);
      });
      is_last ? write(out.values, out.width, job_.y) : activate(out);
    }
  }

  void on_jets(const Stage& stage, const T* upstream) const {
    const Jets<T> jets{stage.values, stage.slopes, stage.width * stride_, part_size_};
    kernels_.jets[job_.parts == 4](jets, upstream);
  }

  void activate(const Stage& stage) const {
    const int64_t count = stage.width * stride_;
    const Stream<T> input{stage.values, false, 0};
    if (job_.activation == kIdentity) return;
    if (job_.parts > 1) return on_jets(stage, nullptr);
    if (!job_.upstream) return apply(kernels_, job_.activation, &input, stage.values, count);
    kernels_.with_slopes[static_cast<int>(job_.activation)](stage.values, stage.slopes, count);
  }

  void through_activation(const Stage& stage, const T* upstream) const {
    if (job_.parts > 1) return on_jets(stage, upstream);
    const Stream<T> factors[] = {{upstream, false, 0}, {stage.slopes, false, 0}};
    apply(kernels_, job_.chain, factors, stage.slopes, stage.width * stride_);
  }

  void backward(int64_t segment, bool adds) {
    T* const share =
        static_cast<T*>(job_.shares) + (job_.shares ? segment * job_.parameter_count() : 0);
    read(job_.upstream, stages_[job_.layers].width, stages_[job_.layers].slopes);
    for (int i = job_.layers - 1; i >= 0; --i) {
      const Stage &in = stages_[i], &out = stages_[i + 1];
      for_parts([&](int part, int64_t at) {
        if (!share) return;
        multiply({in.values + at, stride_, 1}, by_rows(out.slopes + at, out.width), in.width + 1,
                 rows_, out.width, share + in.parameters_offset, adds || part > 0);
      });
      if (i == 0 && !job_.dx) return;
      const bool is_linear = i == 0 || job_.activation == kIdentity;
      for_parts([&](int, int64_t at) {
        multiply({weights_after(in), out.width, 1}, out.slopes + at, in.width, out.width, stride_,
                 (is_linear ? in.slopes : spare_) + at);
      });
      if (!is_linear) through_activation(in, spare_);
    }
    write(stages_[0].slopes, stages_[0].width, job_.dx);
  }

  // c (m x n) = a (m x depth) times b, whose rows are padded to whole vectors.
  void multiply(Left a, const T* b, int64_t m, int64_t depth, int64_t n, T* c,
                bool adds = false) const {
    const int lanes = kernels_.lanes;
    Tile<T> tile;
    tile.depth = depth;
    tile.a_row_stride = a.row_stride;
    tile.a_depth_stride = a.depth_stride;
    tile.b_stride = padded(n);
    tile.c_stride = tile.base_stride = n;
    for_even_parts(tile.b_stride / lanes, kernels_.tile_vectors, [&](int vector, int vectors) {
      tile.b = b + vector * lanes;
      tile.last_lanes = std::min<int>(lanes, n - (vector + vectors - 1) * lanes);
      for_even_parts(m, kTileRows, [&](int row, int rows) {
        tile.a = a.values + row * a.row_stride;
        tile.c = c + row * n + vector * lanes;
        tile.base = adds ? tile.c : nullptr;
        kernels_.tiles[rows - 1][vectors - 1](tile);
      });
    });
  }

  int64_t padded(int64_t count) const { return (count + kernels_.lanes - 1) & -kernels_.lanes; }

  // Features turned back into rows, each padded to whole vectors.
  const T* by_rows(const T* features, int64_t width) const {
    kernels_.pack_panel(features, rows_, 1, width, stride_, padded(width), spare_);
    return spare_;
  }

  void read(const void* matrix, int64_t width, T* features) const {
    for_parts([&](int part, int64_t at) {
      const T* block = static_cast<const T*>(matrix) + (part * job_.rows + first_) * width;
      kernels_.pack_panel(block, width, 1, rows_, width, stride_, features + at);
    });
  }

  void write(const T* features, int64_t width, void* matrix) const {
    for_parts([&](int part, int64_t at) {
      T* block = static_cast<T*>(matrix) + (part * job_.rows + first_) * width;
      const T* rows = by_rows(features + at, width);
      for (int64_t i = 0; i < rows_; ++i)
        std::copy_n(rows + i * padded(width), width, block + i * width);
    });
  }

  const Kernels<T>& kernels_;
  const NetworkJob& job_;
  std::shared_ptr<void> memory_;
  Stage stages_[kMaxNetworkLayers + 1];
  T* spare_;
  int64_t part_size_;
  // The block at hand.
  int64_t first_ = 0, rows_ = 0, stride_ = 0;
};

}  // namespace

void CpuDevice::run_network(const NetworkJob& job) {
  with_compute_type(job.dtype, [&](auto zero) {
    parallel_for(job.segments, [&](int64_t segment) {
      Network(kernels_for<decltype(zero)>(variant_), job).run(segment);
    });
  });
}

}  // namespace gs::cpu
