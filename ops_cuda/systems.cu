// Factors matrices that are too large for a thread's registers, with a block for each, and solves
// their systems, with a thread for each column.
#include "cuda_device.h"
#include "launch.cuh"

namespace gs::cuda {
namespace {

#define GS_BLOCK_LOOP(index, begin, end) \
  for (int64_t index = (begin) + threadIdx.x; index < (end); index += kThreads)

template <class T>
__device__ void exchange(T& a, T& b) {
  const T first = a;
  a = b, b = first;
}

// A pivot that is not positive gives a NaN, which spreads to the last.
template <class T>
__global__ void cholesky_kernel(const FactorJob job) {
  const int64_t n = job.n;
  for (int64_t matrix = blockIdx.x; matrix < job.matrices; matrix += gridDim.x) {
    const T* a = static_cast<const T*>(job.a) + matrix * n * n;
    T* const l = static_cast<T*>(job.factors) + matrix * n * n;
    T root = 0;
    for (int64_t j = 0; j < n; ++j) {
      const auto rest = [&](int64_t i) {
        T sum = a[i * n + j];
        for (int64_t k = 0; k < j; ++k) sum -= l[i * n + k] * l[j * n + k];
        return sum;
      };
      const T pivot = rest(j);
      root = pivot > 0 ? math::sqrt(pivot) : T(GS_NAN);
      GS_BLOCK_LOOP(i, 0, n) l[i * n + j] = i < j ? 0 : i == j ? root : rest(i) / root;
      __syncthreads();
    }
    if (root > 0) continue;
    GS_BLOCK_LOOP(i, 0, n * n) l[i] = i % n <= i / n ? T(GS_NAN) : 0;
  }
}

template <class T>
__global__ void lu_kernel(const FactorJob job) {
  const int64_t n = job.n;
  for (int64_t matrix = blockIdx.x; matrix < job.matrices; matrix += gridDim.x) {
    const auto lu = LuFactors<T>::of(static_cast<T*>(job.factors), matrix, n);
    T* const a = lu.triangles();
    GS_BLOCK_LOOP(i, 0, n * n) a[i] = static_cast<const T*>(job.a)[matrix * n * n + i];
    __syncthreads();
    for (int64_t k = 0; k < n; ++k) {
      if (threadIdx.x == 0) {
        int64_t best = k;
        for (int64_t i = k + 1; i < n; ++i) {
          if (math::abs(a[i * n + k]) > math::abs(a[best * n + k])) best = i;
        }
        lu.pivots()[k] = best;
      }
      __syncthreads();
      GS_BLOCK_LOOP(j, 0, n) exchange(a[k * n + j], a[lu.pivot(k) * n + j]);
      __syncthreads();
      // Under a pivot of 0 there is nothing to eliminate.
      GS_BLOCK_LOOP(i, k + 1, a[k * n + k] == 0 ? 0 : n) {
        const T factor = a[i * n + k] /= a[k * n + k];
        for (int64_t j = k + 1; j < n; ++j) a[i * n + j] -= factor * a[k * n + j];
      }
      __syncthreads();
    }
    if (threadIdx.x == 0) lu.summarize();
  }
}

template <class T>
__global__ void solve_kernel(const SolveJob job) {
  const int64_t n = job.n, m = job.columns;
  GS_GRID_LOOP(item, job.systems * m) {
    const int64_t system = item / m;
    const T* b = static_cast<const T*>(job.b) + job.b_at(system) * n * m + item % m;
    T* const x = static_cast<T*>(job.x) + system * n * m + item % m;
    for (int64_t i = 0; i < n; ++i) x[i * m] = b[i * m];
    const auto substitute = [&](const T* a, bool is_lower, bool is_unit) {
      for (int64_t step = 0; step < n; ++step) {
        const int64_t i = is_lower ? step : n - 1 - step;
        T rest = x[i * m];
        for (int64_t j = is_lower ? 0 : i + 1; j < (is_lower ? i : n); ++j) {
          rest -= a[job.transposed ? j * n + i : i * n + j] * x[j * m];
        }
        x[i * m] = is_unit ? rest : rest / a[i * n + i];
      }
    };
    if (job.form != SolveJob::Form::kLu) {
      const bool is_lower = (job.form == SolveJob::Form::kLower) != job.transposed;
      substitute(static_cast<const T*>(job.a) + job.a_at(system) * n * n, is_lower, false);
      continue;
    }
    const auto lu = LuFactors<const T>::of(static_cast<const T*>(job.a), job.a_at(system), n);
    for (int64_t k = 0; k < n && !job.transposed; ++k) exchange(x[k * m], x[lu.pivot(k) * m]);
    substitute(lu.triangles(), /*is_lower=*/true, /*is_unit=*/!job.transposed);
    substitute(lu.triangles(), /*is_lower=*/false, /*is_unit=*/job.transposed);
    for (int64_t k = n - 1; k >= 0 && job.transposed; --k) exchange(x[k * m], x[lu.pivot(k) * m]);
  }
}

}  // namespace

void CudaDevice::factor(const FactorJob& job) {
  with_compute_type(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_blocks(job.is_cholesky ? cholesky_kernel<T> : lu_kernel<T>, job.matrices, stream_, job);
  });
}

void CudaDevice::solve(const SolveJob& job) {
  with_compute_type(job.dtype, [&](auto zero) {
    launch(solve_kernel<decltype(zero)>, job.systems * job.columns, stream_, job);
  });
}

}  // namespace gs::cuda
