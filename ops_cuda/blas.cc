#include "blas.h"

#include <climits>
#include <mutex>

namespace gs::cuda {
namespace {

// Smaller products gain more from our fused bias and activation than from cuBLAS's tiles.
constexpr double kMinMultiplications = 1 << 26;
constexpr int64_t kMinSide = 16;

// Of cublasComputeType_t, cublasMath_t and cublasGemmAlgo_t.
constexpr int kInFloat32 = 68, kInFloat64 = 70, kInTf32 = 77;
constexpr int kNeverSumInHalves = 16, kDefaultAlgorithm = -1;

int data_type_of(DType dtype) {
  return dtype == DType::kFloat16 ? 2 : dtype == DType::kBFloat16 ? 14 : dtype == DType::kFloat64;
}

struct Blas {
  Function<Handle*> create{Library::kBlas, "cublasCreate_v2"};
  Function<Handle, Handle> set_stream{Library::kBlas, "cublasSetStream_v2"};
  Function<Handle, int> set_math_mode{Library::kBlas, "cublasSetMathMode"};
  Function<Handle, int, int, int, int, int, const void*, const void*, int, int, long long,
           const void*, int, int, long long, const void*, void*, int, int, long long, int, int, int>
      multiply{Library::kBlas, "cublasGemmStridedBatchedEx"};

  // A handle has one workspace, so each stream gets its own. It is null if none could be made.
  std::mutex mutex;
  std::map<std::pair<int, Handle>, Handle> handles;

  Handle handle_for(const Card& card, Handle stream) {
    const auto [entry, is_new] = handles.try_emplace({card.ordinal, stream});
    Handle& handle = entry->second;
    if (is_new && (create(&handle) || set_stream(handle, stream) ||
                   set_math_mode(handle, kNeverSumInHalves))) {
      handle = nullptr;
    }
    return handle;
  }
};

// It is looked for again until it is found, since the framework may load it late.
Blas* find_blas() {
  if (!find_function(Library::kBlas, "cublasGemmStridedBatchedEx")) return nullptr;
  static auto* const blas = new Blas;
  return blas;
}

// cuBLAS goes by columns, so to it each of our matrices is its own transpose.
struct Side {
  int is_transposed, leading;
  long long stride;

  Side(const Matrices& matrices, int64_t elements)
      : is_transposed(matrices.column_stride != 1),
        leading(is_transposed ? matrices.column_stride : matrices.row_stride),
        stride(matrices.matrix.strides[0] * elements) {}
};

}  // namespace

bool suits_blas(const ProductJob& job) {
  const bool is_even = job.terms == 1 && job.a.matrix.rank == 1 && job.b.matrix.rank == 1;
  return is_even && 1.0 * job.batches * job.m * job.n * job.k >= kMinMultiplications &&
         std::min({job.m, job.n, job.k}) >= kMinSide &&
         std::max({job.batches, job.m, job.n, job.k}) <= INT_MAX && find_blas();
}

bool multiply_by_blas(const ProductJob& job, const Card& card, Handle stream, bool allows_tf32) {
  const bool is_wide = job.dtype == DType::kFloat64;
  const int compute = is_wide                                         ? kInFloat64
                      : allows_tf32 && job.a.dtype == DType::kFloat32 ? kInTf32
                                                                      : kInFloat32;
  const float narrow[] = {0, 1};
  const double wide[] = {0, 1};
  const auto number = [&](int value) -> const void* {
    return is_wide ? static_cast<const void*>(&wide[value]) : &narrow[value];
  };
  const Side a(job.a, job.m * job.k), b(job.b, job.k * job.n);

  Blas& blas = *find_blas();
  const std::lock_guard lock(blas.mutex);
  const Handle handle = blas.handle_for(card, stream);
  return handle && blas.multiply(handle, b.is_transposed, a.is_transposed, job.n, job.m, job.k,
                                 number(1), job.b.data, data_type_of(job.b.dtype), b.leading,
                                 b.stride, job.a.data, data_type_of(job.a.dtype), a.leading,
                                 a.stride, number(0), job.c, data_type_of(job.dtype), job.n,
                                 job.m * job.n, job.batches, compute, kDefaultAlgorithm) == 0;
}

}  // namespace gs::cuda
