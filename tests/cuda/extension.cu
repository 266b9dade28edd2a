// A PyTorch extension as people write it, with its host code: the cost volume of optical flow.

#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>
#include <cuda_runtime.h>
#include <torch/extension.h>

#include <vector>

#define CHECK_FEATURES(x)                                \
  TORCH_CHECK(x.is_cuda(), #x " must be a CUDA tensor"); \
  TORCH_CHECK(x.dim() == 4, #x " must be (batch, channels, height, width)")

namespace {

constexpr int kSide = 16;

template <typename scalar_t, size_t rank>
using Accessor = torch::PackedTensorAccessor32<scalar_t, rank, torch::RestrictPtrTraits>;

__device__ __forceinline__ bool within(int64_t y, int64_t x, int64_t height, int64_t width) {
  return y >= 0 && y < height && x >= 0 && x < width;
}

// The volume is (batch, shifts in y, shifts in x, height, width).
template <typename scalar_t>
__global__ void correlation_forward_kernel(
    const torch::PackedTensorAccessor32<scalar_t, 4, torch::RestrictPtrTraits> first,
    const torch::PackedTensorAccessor32<scalar_t, 4, torch::RestrictPtrTraits> second,
    torch::PackedTensorAccessor32<scalar_t, 5, torch::RestrictPtrTraits> volume, int dilation) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  const int channels = first.size(1), height = first.size(2), width = first.size(3);
  if (!within(y, x, height, width)) return;

  const int n = blockIdx.z, radius = volume.size(1) / 2;
  const auto here = first[n], there = second[n];
  for (int i = 0; i < volume.size(1); ++i) {
    for (int j = 0; j < volume.size(2); ++j) {
      const int v = y + (i - radius) * dilation, u = x + (j - radius) * dilation;
      scalar_t sum = 0;
      if (within(v, u, height, width)) {
        for (int c = 0; c < channels; ++c) sum += here[c][y][x] * there[c][v][u];
      }
      volume[n][i][j][y][x] = sum / static_cast<scalar_t>(channels);
    }
  }
}

template <typename scalar_t>
__global__ void correlation_backward_kernel(const Accessor<scalar_t, 5> grad_volume,
                                            const Accessor<scalar_t, 4> first,
                                            const Accessor<scalar_t, 4> second,
                                            Accessor<scalar_t, 4> grad_first,
                                            Accessor<scalar_t, 4> grad_second, int dilation) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  const int channels = first.size(1), height = first.size(2), width = first.size(3);
  if (!within(y, x, height, width)) return;

  const int n = blockIdx.z, radius = grad_volume.size(1) / 2;
  for (int i = 0; i < grad_volume.size(1); ++i) {
    for (int j = 0; j < grad_volume.size(2); ++j) {
      const int v = y + (i - radius) * dilation, u = x + (j - radius) * dilation;
      if (!within(v, u, height, width)) continue;
      const scalar_t grad = grad_volume[n][i][j][y][x] / channels;
      for (int c = 0; c < channels; ++c) {
        atomicAdd(&grad_first[n][c][y][x], grad * second[n][c][v][u]);
        atomicAdd(&grad_second[n][c][v][u], grad * first[n][c][y][x]);
      }
    }
  }
}

template <typename scalar_t, size_t rank>
Accessor<scalar_t, rank> packed(const torch::Tensor& tensor) {
  return tensor.packed_accessor32<scalar_t, rank, torch::RestrictPtrTraits>();
}

dim3 blocks_for(const torch::Tensor& features) {
  return dim3((features.size(3) + kSide - 1) / kSide, (features.size(2) + kSide - 1) / kSide,
              features.size(0));
}

}  // namespace

torch::Tensor correlation_forward(torch::Tensor first, torch::Tensor second, int radius,
                                  int dilation) {
  CHECK_FEATURES(first);
  CHECK_FEATURES(second);
  const at::cuda::OptionalCUDAGuard guard(device_of(first));
  const int64_t shifts = 2 * radius + 1;
  auto volume =
      torch::empty({first.size(0), shifts, shifts, first.size(2), first.size(3)}, first.options());

  const dim3 threads(kSide, kSide);
  const cudaStream_t stream = at::cuda::getCurrentCUDAStream();
  AT_DISPATCH_FLOATING_TYPES(
      first.scalar_type(), "correlation_forward", ([&] {
        correlation_forward_kernel<scalar_t><<<blocks_for(first), threads, 0, stream>>>(
            first.packed_accessor32<scalar_t, 4, torch::RestrictPtrTraits>(),
            second.packed_accessor32<scalar_t, 4, torch::RestrictPtrTraits>(),
            volume.packed_accessor32<scalar_t, 5, torch::RestrictPtrTraits>(), dilation);
      }));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return volume;
}

std::vector<torch::Tensor> correlation_backward(torch::Tensor grad_volume, torch::Tensor first,
                                                torch::Tensor second, int dilation) {
  const at::cuda::OptionalCUDAGuard guard(device_of(first));
  auto grad_first = torch::zeros_like(first), grad_second = torch::zeros_like(second);

  const dim3 threads(kSide, kSide);
  const cudaStream_t stream = at::cuda::getCurrentCUDAStream();
  AT_DISPATCH_FLOATING_TYPES(first.scalar_type(), "correlation_backward", [&] {
    correlation_backward_kernel<scalar_t><<<blocks_for(first), threads, 0, stream>>>(
        packed<scalar_t, 5>(grad_volume), packed<scalar_t, 4>(first), packed<scalar_t, 4>(second),
        packed<scalar_t, 4>(grad_first), packed<scalar_t, 4>(grad_second), dilation);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {grad_first, grad_second};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("forward", &correlation_forward, "The cost volume of two feature maps");
  m.def("backward", &correlation_backward, "Its gradients by both maps");
}
