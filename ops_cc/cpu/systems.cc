// Factors matrices that are too large for a lane's registers, and solves their systems. Each takes
// a panel of columns at a time, in which nearly all the work is substitution.
#include <cmath>

#include "cpu/panels.h"

namespace gs::cpu {
namespace {

constexpr int64_t kPanelVectors = 2;
// Several panels repay a transposed copy of a matrix that is larger than this.
constexpr int64_t kCachedBytes = 256 * 1024;

// A few columns of a matrix of n rows, as whole vectors.
template <class T>
class Panel {
 public:
  Panel(const Kernels<T>& kernels, int64_t n)
      : kernels_(kernels), memory_(allocate_aligned(n * most_columns() * sizeof(T))) {}

  int64_t most_columns() const { return kPanelVectors * kernels_.lanes; }

  // As many as fit of those columns.
  void load(Strided<T> from, int64_t rows, int64_t columns) {
    rows_ = rows, columns_ = std::min(columns, most_columns());
    width_ = round_up(columns_, kernels_.lanes);
    kernels_.pack_panel(from.values, rows, from.row_stride, columns_, from.column_stride, width_,
                        row(0));
  }
  void store(T* to, int64_t row_stride) const {
    kernels_.unpack_panel(row(0), rows_, width_, columns_, to, row_stride);
  }

  int64_t columns() const { return columns_; }
  T* row(int64_t i) const { return static_cast<T*>(memory_.get()) + i * width_; }
  void swap_rows(int64_t i, int64_t j) {
    if (i != j) std::swap_ranges(row(i), row(i + 1), row(j));
  }

  // See Substitution.
  void substitute(Strided<T> a, int64_t begin, int64_t end, int64_t unknowns, bool is_unit) {
    run({begin, end, unknowns, a.values, a.row_stride, a.column_stride, is_unit, row(0), width_});
  }

  void solve(Strided<T> a, bool is_lower, bool is_unit) {
    if (is_lower) return substitute(a, 0, rows_, rows_, is_unit);
    const T* corner = a.values + (rows_ - 1) * (a.row_stride + a.column_stride);
    run({0, rows_, rows_, corner, -a.row_stride, -a.column_stride, is_unit, row(rows_ - 1),
         -width_});
  }

 private:
  void run(const Substitution<T>& job) { kernels_.substitute[width_ > kernels_.lanes](job); }

  const Kernels<T>& kernels_;
  std::shared_ptr<void> memory_;
  int64_t rows_ = 0, columns_ = 0, width_ = 0;
};

// The panel holds the next rows of `l`, transposed. Returns whether `a` is positive definite.
template <class T>
bool cholesky(Panel<T>& panel, const T* a, int64_t n, T* l) {
  for (int64_t first = 0; first < n; first += panel.columns()) {
    panel.load({a + first * n, 1, n}, std::min(n, first + panel.most_columns()), n - first);
    const int64_t end = first + panel.columns();
    panel.substitute({l, n, 1}, 0, first, first, false);
    for (int64_t i = first; i < end; ++i) {
      for (int64_t j = 0; j < first; ++j) l[i * n + j] = panel.row(j)[i - first];
    }
    panel.substitute({l, n, 1}, first, end, first, false);
    for (int64_t j = first; j < end; ++j) {
      T* const column = panel.row(j) - first;
      if (!(column[j] > 0)) return false;
      const T root = std::sqrt(column[j]);
      for (int64_t i = j; i < end; ++i) l[i * n + j] = column[i] = i == j ? root : column[i] / root;
      for (int64_t k = j + 1; k < end; ++k) {
        for (int64_t i = k; i < end; ++i) panel.row(k)[i - first] -= column[k] * column[i];
      }
    }
  }
  return true;
}

template <class T>
void eliminate(Panel<T>& panel, const T* a, LuFactors<T> lu) {
  const int64_t n = lu.n;
  T* const both = lu.triangles();
  std::copy_n(a, n * n, both);
  for (int64_t first = 0; first < n; first += panel.columns()) {
    panel.load({both + first, n, 1}, n, n - first);
    panel.substitute({both, n, 1}, 0, n, first, true);
    for (int64_t c = 0, k = first; c < panel.columns(); ++c, ++k) {
      int64_t best = k;
      T largest = std::abs(panel.row(k)[c]);
      for (int64_t i = k + 1; i < n; ++i) {
        if (const T size = std::abs(panel.row(i)[c]); size > largest) best = i, largest = size;
      }
      lu.pivots()[k] = best;
      panel.swap_rows(k, best);
      if (best != k) std::swap_ranges(both + k * n, both + (k + 1) * n, both + best * n);
      // Under a pivot of 0 there is nothing to eliminate.
      for (int64_t i = k + 1; i < n && largest != 0; ++i) {
        T *row = panel.row(i), *pivot = panel.row(k);
        const T factor = row[c] /= pivot[c];
        for (int64_t j = c + 1; j < panel.columns(); ++j) row[j] -= factor * pivot[j];
      }
    }
    panel.store(both + first, n);
  }
  lu.summarize();
}

// `a` is transposed already if the job is.
template <class T>
void solve_factored(Panel<T>& panel, Strided<T> a, LuFactors<const T> lu, bool is_transposed) {
  for (int64_t k = 0; k < lu.n && !is_transposed; ++k) panel.swap_rows(k, lu.pivot(k));
  panel.solve(a, /*is_lower=*/true, /*is_unit=*/!is_transposed);
  panel.solve(a, /*is_lower=*/false, /*is_unit=*/is_transposed);
  for (int64_t k = lu.n - 1; k >= 0 && is_transposed; --k) panel.swap_rows(k, lu.pivot(k));
}

}  // namespace

void CpuDevice::factor(const FactorJob& job) {
  with_compute_type(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t n = job.n;
    for_ranges(job.matrices, kTaskProducts / n / n / n, [&](int64_t begin, int64_t end) {
      Panel<T> panel(kernels_for<T>(variant_), n);
      for (int64_t i = begin; i < end; ++i) {
        const T* a = static_cast<const T*>(job.a) + i * n * n;
        if (!job.is_cholesky) {
          eliminate(panel, a, LuFactors<T>::of(static_cast<T*>(job.factors), i, n));
          continue;
        }
        T* const l = static_cast<T*>(job.factors) + i * n * n;
        std::fill_n(l, n * n, 0);
        if (cholesky(panel, a, n, l)) continue;
        for (int64_t row = 0; row < n; ++row) std::fill_n(l + row * n, row + 1, GS_NAN);
      }
    });
  });
}

void CpuDevice::solve(const SolveJob& job) {
  with_compute_type(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Kernels<T>& kernels = kernels_for<T>(variant_);
    const int64_t n = job.n, m = job.columns, width = kPanelVectors * kernels.lanes;
    const int64_t panels = ceil_div(m, width);
    const bool is_lu = job.form == SolveJob::Form::kLu;
    const auto factors = [&](int64_t system) {
      return LuFactors<const T>::of(static_cast<const T*>(job.a), job.a_at(system), n);
    };
    const auto matrix = [&](int64_t system) {
      const Strided<T> a{is_lu ? factors(system).triangles()
                               : static_cast<const T*>(job.a) + job.a_at(system) * n * n,
                         n, 1};
      return job.transposed ? a.transposed() : a;
    };
    // The panels of so many systems from `first` on, whose matrices `matrix_of` gives.
    const auto run = [&](int64_t first, int64_t systems, const auto& matrix_of) {
      for_ranges(systems * panels, kTaskProducts / n / n / width, [&](int64_t begin, int64_t end) {
        Panel<T> panel(kernels, n);
        for (int64_t item = begin; item < end; ++item) {
          const int64_t system = first + item / panels, column = item % panels * width;
          const T* b = static_cast<const T*>(job.b) + job.b_at(system) * n * m;
          panel.load({b + column, m, 1}, n, m - column);
          if (is_lu) {
            solve_factored(panel, matrix_of(system), factors(system), job.transposed);
          } else {
            const bool is_lower = (job.form == SolveJob::Form::kLower) != job.transposed;
            panel.solve(matrix_of(system), is_lower, /*is_unit=*/false);
          }
          panel.store(static_cast<T*>(job.x) + system * n * m + column, m);
        }
      });
    };
    if (!job.transposed || panels < 4 || n * n * size_of(job.dtype) <= kCachedBytes)
      return run(0, job.systems, matrix);
    const int64_t stride = round_up(n, kernels.lanes);
    const std::shared_ptr<void> memory = allocate(n * stride * sizeof(T));
    T* const copy = static_cast<T*>(memory.get());
    for (int64_t system = 0; system < job.systems; ++system) {
      kernels.pack_panel(matrix(system).values, n, 1, n, n, stride, copy);
      run(system, 1, [&](int64_t) { return Strided<T>{copy, stride, 1}; });
    }
  });
}

}  // namespace gs::cpu
