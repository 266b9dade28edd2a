// A narrow network. A strip of rows goes through all its layers, and back, while it is in cache.
#include "cpu/panels.h"

namespace gs::cpu {
namespace {

// Packed once for all threads.
template <class T>
struct Weights {
  Weights(const Kernels<T>& kernels, const NetworkJob& job) : packer(kernels) {
    for (int i = 0; i < job.layer_count; ++i) {
      const NetworkLayer& layer = job.layers[i];
      const Strided<T> w{static_cast<const T*>(layer.weights), layer.outputs, 1};
      if (!job.recalls()) forward[i] = packer.reserve(w, layer.inputs, layer.outputs);
      if (job.upstream) backward[i] = packer.reserve(w.transposed(), layer.outputs, layer.inputs);
    }
  }

  Packer<T> packer;
  RightFactor<T> forward[kMaxNetworkLayers], backward[kMaxNetworkLayers];
};

template <class T>
class Network {
 public:
  Network(const Kernels<T>& kernels, const NetworkJob& job, const Weights<T>& weights)
      : kernels_(kernels), job_(job), weights_(weights) {
    for (int i = 0; i < job.layer_count; ++i) widest_ = std::max(widest_, job.layers[i].outputs);
    strip_rows_ = kStripRows * (widest_ * job.parts * sizeof(T) <= 512 ? 2 : 1);
    const int64_t kept = job.upstream && !job.reserve ? job.kept_features + widest_ : 0;
    memory_ = allocate_aligned((2 * widest_ + kept) * job.parts * strip_rows_ * sizeof(T));
  }

  void run(int64_t segment) {
    const int64_t begin = segment * job_.segment_rows;
    const int64_t end = std::min(job_.rows, begin + job_.segment_rows);
    for (first_ = begin; first_ < end; first_ += strip_rows_) {
      rows_ = std::min(strip_rows_, end - first_);
      if (!job_.recalls()) forward();
      if (job_.upstream) backward(segment, /*adds=*/first_ > begin);
    }
  }

 private:
  // The strip at hand of a matrix, for each part of a jet.
  struct Strip {
    T* first;
    int64_t part_size;

    T* operator[](int part) const { return first + part * part_size; }
  };

  Strip strip_of(const void* matrix, int64_t width) const {
    return {static_cast<T*>(const_cast<void*>(matrix)) + first_ * width, job_.rows * width};
  }

  Strip in_memory(int64_t feature, int64_t width) const {
    return {static_cast<T*>(memory_.get()) + feature * job_.parts * strip_rows_,
            strip_rows_ * width};
  }

  // Neighbouring layers take turns with two of these.
  Strip spare(int layer, int64_t width) const { return in_memory(layer % 2 * widest_, width); }

  Strip kept(int64_t feature, int64_t width) const {
    if (!job_.reserve) return in_memory(2 * widest_ + feature, width);
    return strip_of(static_cast<const T*>(job_.reserve) + feature * job_.rows, width);
  }

  // The results of a layer.
  Strip values(int i) const {
    if (i < 0) return strip_of(job_.x, job_.layers[0].inputs);
    const NetworkLayer& layer = job_.layers[i];
    if (i + 1 == job_.layer_count && job_.y) return strip_of(job_.y, layer.outputs);
    const bool is_kept = job_.upstream || job_.reserve;
    return is_kept ? kept(layer.values_at, layer.outputs) : spare(i, layer.outputs);
  }

  Strip slopes(int i) const {
    const NetworkLayer& layer = job_.layers[i];
    if (layer.is_piecewise) return values(i);
    const bool is_kept = job_.upstream || job_.reserve;
    return is_kept ? kept(layer.slopes_at, layer.outputs) : spare(i + 1, layer.outputs);
  }

  void forward() const {
    for (int i = 0; i < job_.layer_count; ++i) {
      const NetworkLayer& layer = job_.layers[i];
      if (i + 1 == job_.layer_count && job_.upstream && layer.activation == kIdentity) return;
      const Strip in = values(i - 1), out = values(i);
      // A jet's further parts are derivatives, which the bias does not enter.
      for (int part = 0; part < job_.parts; ++part) {
        multiply_in_cache(kernels_, {in[part], layer.inputs, 1}, rows_, weights_.forward[i],
                          out[part], part == 0 ? static_cast<const T*>(layer.bias) : nullptr);
      }
      if (layer.activation != kIdentity) activate(i);
    }
  }

  void activate(int i) const {
    const NetworkLayer& layer = job_.layers[i];
    T* const z = values(i)[0];
    const Stream<T> input{z, false, 0};
    if (job_.parts > 1) {
      on_jets(i, nullptr);
    } else if (layer.is_piecewise || !(job_.upstream || job_.reserve)) {
      apply(kernels_, layer.activation, &input, z, rows_ * layer.outputs);
    } else {
      kernels_.with_slopes[static_cast<int>(layer.activation)](z, slopes(i)[0],
                                                               rows_ * layer.outputs);
    }
  }

  void on_jets(int i, const T* upstream) const {
    const Jets<T> jets{values(i)[0], slopes(i)[0], rows_ * job_.layers[i].outputs,
                       values(i).part_size};
    kernels_.jets[job_.parts == 4](jets, upstream);
  }

  // The gradient of what the activation was given.
  Strip through_activation(int i, Strip upstream) const {
    const NetworkLayer& layer = job_.layers[i];
    if (layer.activation == kIdentity) return upstream;
    if (job_.parts > 1) return on_jets(i, upstream[0]), slopes(i);
    const Stream<T> factors[] = {{upstream[0], false, 0}, {slopes(i)[0], false}};
    const Strip result = spare(i, layer.outputs);
    apply(kernels_, layer.chain, factors, result[0], rows_ * layer.outputs);
    return result;
  }

  void backward(int64_t segment, bool adds) const {
    Strip d = strip_of(job_.upstream, job_.layers[job_.layer_count - 1].outputs);
    for (int i = job_.layer_count - 1; i >= 0; --i) {
      const NetworkLayer& layer = job_.layers[i];
      const Strip dz = through_activation(i, d);
      if (job_.shares) add_share(i, dz, segment, adds);
      if (i == 0 && !job_.dx) return;
      d = i == 0 ? strip_of(job_.dx, layer.inputs) : spare(i - 1, layer.inputs);
      for (int part = 0; part < job_.parts; ++part) {
        multiply_in_cache<T>(kernels_, {dz[part], layer.outputs, 1}, rows_, weights_.backward[i],
                             d[part], nullptr);
      }
    }
  }

  void add_share(int i, Strip dz, int64_t segment, bool adds) const {
    const NetworkLayer& layer = job_.layers[i];
    T* const dw = static_cast<T*>(job_.shares) + segment * job_.parameter_count + layer.share_at;
    for (int part = 0; part < job_.parts; ++part) {
      multiply_in_cache(kernels_, {values(i - 1)[part], 1, layer.inputs}, layer.inputs,
                        {dz[part], rows_, layer.outputs}, dw, adds || part > 0 ? dw : nullptr);
    }
    T sums[kMaxNetworkWidth];
    kernels_.sum_rows(dz[0], rows_, layer.outputs, sums);
    add_into(kernels_, sums, layer.outputs, dw + layer.inputs * layer.outputs, adds);
  }

  const Kernels<T>& kernels_;
  const NetworkJob& job_;
  const Weights<T>& weights_;
  std::shared_ptr<void> memory_;
  int widest_ = 0;
  int64_t strip_rows_;
  // The strip at hand.
  int64_t first_ = 0, rows_ = 0;
};

}  // namespace

void CpuDevice::run_network(const NetworkJob& job) {
  with_compute_type(job.dtype, [&](auto zero) {
    const auto& kernels = kernels_for<decltype(zero)>(variant_);
    const Weights weights(kernels, job);
    pack(weights.packer);
    parallel_for(job.segments,
                 [&](int64_t segment) { Network(kernels, job, weights).run(segment); });
  });
}

}  // namespace gs::cpu
