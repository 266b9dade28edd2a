// What TensorFlow's and PyTorch's headers give to device code.

#define GOOGLE_CUDA 1
#define EIGEN_DEVICE_FUNC __GS_ANY
#define EIGEN_ALWAYS_INLINE inline
#define EIGEN_STRONG_INLINE inline
#define GPU_1D_KERNEL_LOOP(i, n) \
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)
#define CUDA_1D_KERNEL_LOOP GPU_1D_KERNEL_LOOP
#define CUDA_KERNEL_LOOP GPU_1D_KERNEL_LOOP

namespace tensorflow {
using int8 = int8_t;
using int16 = int16_t;
using int32 = int32_t;
using int64 = int64_t;
using uint8 = uint8_t;
using uint16 = uint16_t;
using uint32 = uint32_t;
using uint64 = uint64_t;

template <class T> __device__ T ldg(const T* address) { return *address; }
template <class T, class U> __device__ T GpuAtomicAdd(T* to, U x) { return atomicAdd(to, T(x)); }
template <class T, class U> __device__ T CudaAtomicAdd(T* to, U x) { return atomicAdd(to, T(x)); }
}  // namespace tensorflow

namespace Eigen {
using half = __half;
using bfloat16 = __nv_bfloat16;
}  // namespace Eigen

#define C10_DEVICE __device__
#define C10_HOST_DEVICE __GS_ANY
#define C10_WARP_SIZE 32
#define C10_LAUNCH_BOUNDS_1(...)
#define C10_LAUNCH_BOUNDS_2(...)
#define CUDA_KERNEL_ASSERT assert
#define CUDA_KERNEL_LOOP_TYPE(i, n, Index) \
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)

template <class T> __device__ T gpuAtomicAdd(T* to, __gs_as<T> x) { return atomicAdd(to, x); }
template <class T> __device__ void gpuAtomicAddNoReturn(T* to, __gs_as<T> x) { atomicAdd(to, x); }

namespace __gs_torch {

using Half = __half;
using BFloat16 = __nv_bfloat16;
template <class T> using opmath_type = std::conditional_t<sizeof(T) == 2, __gs_real<T>, T>;
template <class T, bool = true>
using acc_type = std::conditional_t<std::is_integral_v<T>, int64_t, opmath_type<T>>;

template <class T> __GS_ANY T ceil_div(T a, T b) { return (a + b - 1) / b; }

template <class T> struct DefaultPtrTraits { using PtrType = T*; };
template <class T> struct RestrictPtrTraits { using PtrType = T*; };

// The sizes of a tensor's axes, which lies in row-major order.
template <size_t kRank, class Index>
struct Sizes {
  Index first;
  Sizes<kRank - 1, Index> rest;
  __GS_ANY Index count() const { return first * rest.count(); }
  __GS_ANY Index size(Index axis) const { return axis == 0 ? first : rest.size(axis - 1); }
  __GS_ANY Index stride(Index axis) const { return axis == 0 ? rest.count() : rest.stride(axis - 1); }
};
template <class Index>
struct Sizes<1, Index> {
  Index first;
  __GS_ANY Index count() const { return first; }
  __GS_ANY Index size(Index) const { return first; }
  __GS_ANY Index stride(Index) const { return 1; }
};

// parameters.py knows it by this name.
template <class T, size_t kRank, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
struct GenericPackedTensorAccessor {
  T* first;
  Sizes<kRank, Index> sizes;
  __GS_ANY T* data() const { return first; }
  __GS_ANY Index size(Index axis) const { return sizes.size(axis); }
  __GS_ANY Index stride(Index axis) const { return sizes.stride(axis); }
  __GS_ANY decltype(auto) operator[](Index i) const {
    if constexpr (kRank == 1) return first[i];
    else return GenericPackedTensorAccessor<T, kRank - 1, Traits, Index>{first + i * sizes.rest.count(), sizes.rest};
  }
};

#define __GS_ACCESSOR(name, Usual)                                                                 \
  template <class T, size_t kRank, template <class> class Traits = DefaultPtrTraits, class Index = Usual> \
  using name = GenericPackedTensorAccessor<T, kRank, Traits, Index>;
__GS_ACCESSOR(PackedTensorAccessor32, int32_t) __GS_ACCESSOR(PackedTensorAccessor64, int64_t)
__GS_ACCESSOR(PackedTensorAccessor, int64_t) __GS_ACCESSOR(TensorAccessor, int64_t)

}  // namespace __gs_torch

namespace torch { using namespace __gs_torch; }
namespace at { using namespace __gs_torch; }
namespace c10 { using namespace __gs_torch; }
