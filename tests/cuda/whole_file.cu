// A custom op as people write it for TensorFlow, with its host code. None of its headers is here.
#if GOOGLE_CUDA
#define EIGEN_USE_GPU

#include <cuda_runtime.h>

#include <algorithm>
#include <vector>

#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/util/gpu_kernel_helper.h"

namespace tensorflow {

using GPUDevice = Eigen::GpuDevice;

namespace functor {
namespace {

template <typename T>
struct Huber {
  T delta;

  EIGEN_DEVICE_FUNC T operator()(const T& error) const {
    const T size = std::abs(error);
    return size < delta ? T(0.5) * error * error : delta * (size - delta / 2);
  }
};

__device__ __half Squared(__half x) { return __hmul(x, x); }

template <typename T>
__device__ __forceinline__ T Squared(T x, T scale = T(1)) {
  return scale * x * x;
}

template <typename T, int kChannels, bool kWeighted>
__global__ void __launch_bounds__(256)
    RobustLossKernel(const int64 count, const T* __restrict__ predicted,
                     const T* __restrict__ wanted, const T* __restrict__ weights, T delta,
                     T* __restrict__ loss) {
  const Huber<T> huber{delta};
  GPU_1D_KERNEL_LOOP(index, count) {
    T errors[kChannels] = {};
    for (int c = 0; c < kChannels; ++c) {
      errors[c] = ldg(predicted + index * kChannels + c) - wanted[index * kChannels + c];
    }
    T sum = static_cast<T>(0);
    for (int c = 0; c < kChannels; ++c) sum += huber(errors[c]);
    if constexpr (kWeighted) sum *= Squared(weights[index]);
    GpuAtomicAdd(loss, sum / count);
  }
}

template <typename T>
__global__ void SetZeroKernel(const int count, T* out) {
  CUDA_1D_KERNEL_LOOP(index, count) out[index] = T();
}

}  // namespace

template <typename T>
struct RobustLoss<GPUDevice, T> {
  Status operator()(OpKernelContext* context, const Tensor& predicted, const Tensor& wanted,
                    const Tensor& weights, T delta, Tensor* loss) {
    const GPUDevice& d = context->eigen_device<GPUDevice>();
    const int64 count = predicted.dim_size(0);
    GpuLaunchConfig config = GetGpuLaunchConfig(count, d);
    SetZeroKernel<T><<<1, 1, 0, d.stream()>>>(1, loss->flat<T>().data());
    return GpuLaunchKernel(RobustLossKernel<T, 3, true>, config.block_count,
                           config.thread_per_block, 0, d.stream(), count,
                           predicted.flat<T>().data(), wanted.flat<T>().data(),
                           weights.flat<T>().data(), delta, loss->flat<T>().data());
  }
};

template struct RobustLoss<GPUDevice, float>;
template struct RobustLoss<GPUDevice, Eigen::half>;

}  // namespace functor

REGISTER_KERNEL_BUILDER(Name("RobustLoss").Device(DEVICE_GPU).TypeConstraint<float>("T"),
                        RobustLossOp<GPUDevice, float>);

}  // namespace tensorflow

#endif  // GOOGLE_CUDA
