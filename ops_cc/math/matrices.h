// Factors of small matrices, for any value type. With a vector, each lane holds a matrix of its
// own: so rows are swapped by `select`, and a lane's result never depends on its neighbours.
#pragma once

#include "math/arithmetic.h"

// With all its loops unrolled, a matrix of up to this size lives in registers.
#ifdef __CUDACC__
#define GS_FOR _Pragma("unroll (N <= 6 ? 16 : 1)") for
#define GS_NOINLINE __device__ __noinline__
#else
#define GS_NOINLINE __attribute__((noinline))
#define GS_FOR _Pragma("GCC unroll 6") for
#endif

namespace gs::GS_TARGET {

template <class V, int kRows, int kColumns>
struct Matrix {
  V at[kRows][kColumns];
};

// For a routine that is too long to be written out wherever it is called.
template <class Routine, class... Arguments>
GS_NOINLINE auto outlined(Routine routine, const Arguments&... arguments) {
  return routine(arguments...);
}

template <class V, int M, int N>
GS_INLINE Matrix<V, M, N> identity_matrix() {
  Matrix<V, M, N> result;
  GS_FOR(int i = 0; i < M; ++i) { GS_FOR(int j = 0; j < N; ++j) result.at[i][j] = V(i == j); }
  return result;
}

template <class Condition, class V>
GS_INLINE void swap_if(Condition condition, V& a, V& b) {
  const V first = a;
  a = select(condition, b, a);
  b = select(condition, first, b);
}

// Reads only the lower or the upper triangle of `a`, and no diagonal if that is all ones.
template <bool kTransposed, bool kLower, bool kUnit = false, class V, int N>
GS_INLINE Matrix<V, N, 1> triangular_solve(const Matrix<V, N, N>& a, Matrix<V, N, 1> x) {
  const auto in_order = [](int step) { return kLower != kTransposed ? step : N - 1 - step; };
  GS_FOR(int step = 0; step < N; ++step) {
    const int i = in_order(step);
    GS_FOR(int earlier = 0; earlier < step; ++earlier) {
      const int j = in_order(earlier);
      x.at[i][0] = fma(-(kTransposed ? a.at[j][i] : a.at[i][j]), x.at[j][0], x.at[i][0]);
    }
    if constexpr (!kUnit) x.at[i][0] = x.at[i][0] / a.at[i][i];
  }
  return x;
}

// Gaussian elimination with partial pivoting.
template <class V, int N>
struct Lu {
  // U, and below its diagonal L, whose own diagonal is all ones.
  Matrix<V, N, N> factors;
  // The row that step k swapped with row k, and -1 to the power of the number of swaps.
  V pivots[N], parity;

  GS_INLINE void swap_rows(int k, Matrix<V, N, 1>& x) const {
    GS_FOR(int i = k + 1; i < N; ++i) swap_if(pivots[k] == V(i), x.at[k][0], x.at[i][0]);
  }

  // x, with L and the swaps undone as they are in a transposed system.
  GS_INLINE Matrix<V, N, 1> finish_transposed(Matrix<V, N, 1> x) const {
    x = triangular_solve<true, true, true>(factors, x);
    GS_FOR(int k = N - 1; k >= 0; --k) swap_rows(k, x);
    return x;
  }

  GS_INLINE V determinant() const {
    V product = parity;
    GS_FOR(int i = 0; i < N; ++i) product = product * factors.at[i][i];
    return product;
  }

  GS_INLINE V determinant_sign() const {
    V product = parity;
    GS_FOR(int i = 0; i < N; ++i) product = product * sign(factors.at[i][i]);
    return product;
  }

  GS_INLINE V log_abs_determinant() const {
    V sum = V(0);
    for (int i = 0; i < N; ++i) sum = sum + log(abs(factors.at[i][i]));
    return sum;
  }
};

template <class V, int N>
GS_INLINE Lu<V, N> lu(const Matrix<V, N, N>& matrix) {
  Lu<V, N> result{matrix, {}, V(1)};
  auto& a = result.factors.at;
  GS_FOR(int k = 0; k < N - 1; ++k) {
    V pivot = V(k), largest = abs(a[k][k]);
    GS_FOR(int i = k + 1; i < N; ++i) {
      pivot = select(abs(a[i][k]) > largest, V(i), pivot);
      largest = at_least(largest, abs(a[i][k]));
    }
    GS_FOR(int i = k + 1; i < N; ++i) {
      GS_FOR(int j = 0; j < N; ++j) swap_if(pivot == V(i), a[k][j], a[i][j]);
    }
    result.pivots[k] = pivot;
    result.parity = select(pivot == V(k), result.parity, -result.parity);
    // Under a pivot of 0 there is nothing to eliminate.
    const V divisor = select(largest == 0, V(1), a[k][k]);
    GS_FOR(int i = k + 1; i < N; ++i) {
      a[i][k] = a[i][k] / divisor;
      GS_FOR(int j = k + 1; j < N; ++j) a[i][j] = fma(-a[i][k], a[k][j], a[i][j]);
    }
  }
  return result;
}

template <bool kTransposed, class V, int N>
GS_INLINE Matrix<V, N, 1> solve(const Lu<V, N>& a, Matrix<V, N, 1> x) {
  if constexpr (kTransposed) {
    return a.finish_transposed(triangular_solve<true, false>(a.factors, x));
  } else {
    GS_FOR(int k = 0; k < N; ++k) a.swap_rows(k, x);
    return triangular_solve<false, false>(a.factors,
                                          triangular_solve<false, true, true>(a.factors, x));
  }
}

// The determinant times the transposed inverse. Element (i, j) of U's inverse has the pivots from i
// to j as its denominator, so the determinant leaves just the others, as factors.
template <class V, int N>
GS_INLINE Matrix<V, N, N> cofactors(const Matrix<V, N, N>& matrix) {
  const Lu<V, N> a = lu(matrix);
  const auto& u = a.factors.at;
  Matrix<V, N, N> result;
  V before = a.parity;
  GS_FOR(int i = 0; i < N; ++i) {
    V numerators[N];
    numerators[i] = before;
    GS_FOR(int j = i + 1; j < N; ++j) {
      V sum = numerators[i] * u[i][j];
      GS_FOR(int m = i + 1; m < j; ++m) sum = fma(sum, u[m][m], numerators[m] * u[m][j]);
      numerators[j] = -sum;
    }
    Matrix<V, N, 1> column{};
    V after = V(1);
    GS_FOR(int j = N - 1; j >= i; --j) {
      column.at[j][0] = numerators[j] * after;
      after = after * u[j][j];
    }
    column = a.finish_transposed(column);
    GS_FOR(int j = 0; j < N; ++j) result.at[j][i] = column.at[j][0];
    before = before * u[i][i];
  }
  return result;
}

// Reads the lower triangle. That of the result is all NaN unless the matrix is positive definite.
template <class V, int N>
GS_INLINE Matrix<V, N, N> cholesky(const Matrix<V, N, N>& a) {
  Matrix<V, N, N> result{};
  auto& l = result.at;
  V failure = V(0);
  GS_FOR(int i = 0; i < N; ++i) {
    GS_FOR(int j = 0; j <= i; ++j) {
      V rest = a.at[i][j];
      GS_FOR(int k = 0; k < j; ++k) rest = fma(-l[i][k], l[j][k], rest);
      l[i][j] = j < i ? rest / l[j][j] : sqrt(rest);
      if (j == i) failure = select(rest > 0, failure, V(GS_NAN));
    }
  }
  GS_FOR(int i = 0; i < N; ++i) { GS_FOR(int j = 0; j <= i; ++j) l[i][j] = l[i][j] + failure; }
  return result;
}

// Jacobi's method turns one plane after another, until no element is left off the diagonal. It
// converges quadratically, so that this many sweeps are never needed.
inline constexpr int kMaxSweeps = 30;

template <class V>
GS_INLINE V rounding_unit() {
  return by_precision<V>(0x1p-24, 0x1p-53);
}

// Beside an element of size 1, less than this counts for nothing, and its square is still normal.
template <class V>
GS_INLINE V negligible() {
  return by_precision<V>(0x1p-60, 0x1p-500);
}

template <class V>
struct Rotation {
  V cosine, sine, tangent;

  // The one that makes [[first, mixed], [mixed, second]] diagonal, or none where it is not needed.
  template <class Condition>
  GS_INLINE Rotation(V first, V mixed, V second, Condition is_needed) {
    const V gap = (second - first) * V(0.5), radius = sqrt(fma(gap, gap, mixed * mixed));
    const V adjacent = select(is_needed, abs(gap) + radius, V(1));
    const V opposite = select(is_needed, mixed * copysign(V(1), gap), V(0));
    const V hypotenuse = sqrt(fma(adjacent, adjacent, opposite * opposite));
    cosine = adjacent / hypotenuse, sine = opposite / hypotenuse, tangent = opposite / adjacent;
  }

  GS_INLINE void apply(V& x, V& y) const {
    const V first = x;
    x = fma(cosine, x, -sine * y) + V(0);  // The sum makes a zero positive, turned or not.
    y = fma(cosine, y, sine * first) + V(0);
  }

  template <int M, int N>
  GS_INLINE void apply_to_columns(Matrix<V, M, N>& a, int p, int q) const {
    GS_FOR(int i = 0; i < M; ++i) apply(a.at[i][p], a.at[i][q]);
  }
};

// Divides by the largest element, so that no square leaves the range, and returns that. It is NaN
// if any element is not finite.
template <class V, int M, int N>
GS_INLINE V normalize(Matrix<V, M, N>& a) {
  V largest = V(0), failure = V(0);
  GS_FOR(int i = 0; i < M; ++i) {
    GS_FOR(int j = 0; j < N; ++j) {
      largest = at_least(largest, abs(a.at[i][j]));
      failure = fma(a.at[i][j], V(0), failure);
    }
  }
  largest = select(largest == 0, V(1), largest) + failure;
  GS_FOR(int i = 0; i < M; ++i) {
    GS_FOR(int j = 0; j < N; ++j) a.at[i][j] = a.at[i][j] / largest + V(0);
  }
  return largest;
}

// Sorts the keys, and with them the columns of some matrices.
template <bool kDescending, class V, int N, class... Matrices>
GS_INLINE void sort_columns(V (&keys)[N], Matrices&... matrices) {
  GS_FOR(int p = 0; p < N; ++p) {
    GS_FOR(int q = p + 1; q < N; ++q) {
      const auto is_wrong = kDescending ? keys[p] < keys[q] : keys[p] > keys[q];
      const auto swap_columns = [&](auto& a) {
        GS_FOR(auto& row : a.at) swap_if(is_wrong, row[p], row[q]);
      };
      swap_if(is_wrong, keys[p], keys[q]);
      (swap_columns(matrices), ...);
    }
  }
}

// NaN throughout where the scale is.
template <class V, int M, int N>
GS_INLINE void spoil(Matrix<V, M, N>& a, V scale) {
  GS_FOR(int i = 0; i < M; ++i) {
    GS_FOR(int j = 0; j < N; ++j) a.at[i][j] = fma(scale, V(0), a.at[i][j]);
  }
}

template <class V, int N>
struct Eigensystem {
  V values[N];
  Matrix<V, N, N> vectors;
};

// Reads the lower triangle.
template <class V, int N>
GS_INLINE Eigensystem<V, N> eigh(Matrix<V, N, N> matrix) {
  auto& a = matrix.at;
  GS_FOR(int i = 0; i < N; ++i) { GS_FOR(int j = 0; j < i; ++j) a[j][i] = a[i][j]; }
  const V scale = normalize(matrix);
  const auto below = [&](int i, int j) -> V& { return i > j ? a[i][j] : a[j][i]; };
  Eigensystem<V, N> result{{}, identity_matrix<V, N, N>()};
  bool has_turned = true;
  for (int sweep = 0; has_turned && sweep < kMaxSweeps; ++sweep) {
    has_turned = false;
    GS_FOR(int p = 0; p < N; ++p) {
      GS_FOR(int q = p + 1; q < N; ++q) {
        const V mixed = a[q][p], smaller = at_most(abs(a[p][p]), abs(a[q][q]));
        const auto is_needed = abs(mixed) > at_least(rounding_unit<V>() * smaller, negligible<V>());
        if (!any(is_needed)) continue;
        has_turned = true;
        const Rotation<V> turn(a[p][p], mixed, a[q][q], is_needed);
        a[p][p] = fma(-turn.tangent, mixed, a[p][p]);
        a[q][q] = fma(turn.tangent, mixed, a[q][q]);
        a[q][p] = select(is_needed, V(0), mixed);
        GS_FOR(int i = 0; i < N; ++i) {
          if (i != p && i != q) turn.apply(below(i, p), below(i, q));
        }
        turn.apply_to_columns(result.vectors, p, q);
      }
    }
  }
  GS_FOR(int i = 0; i < N; ++i) result.values[i] = a[i][i] * scale;
  sort_columns<false>(result.values, result.vectors);
  spoil(result.vectors, scale);
  return result;
}

template <class V, int M, int N>
GS_INLINE V column_product(const Matrix<V, M, N>& a, int p, const Matrix<V, M, N>& b, int q,
                           int first_row = 0) {
  V sum = V(0);
  GS_FOR(int i = first_row; i < M; ++i) sum = fma(a.at[i][p], b.at[i][q], sum);
  return sum;
}

// Orthonormal columns that point as those of `a` do, by Householder's reflections. Dividing each by
// its length would not do for those that are 0, or lost in rounding.
template <class V, int M, int N>
GS_INLINE Matrix<V, M, N> orthonormal_columns(Matrix<V, M, N> a) {
  Matrix<V, M, N> q = identity_matrix<V, M, N>();
  V weights[N];
  // From row k on, column k of `a` becomes the normal of mirror k.
  const auto reflect = [&](int k, Matrix<V, M, N>& x, int first_column) {
    GS_FOR(int j = first_column; j < N; ++j) {
      const V share = weights[k] * column_product(a, k, x, j, k);
      GS_FOR(int i = k; i < M; ++i) x.at[i][j] = fma(-share, a.at[i][k], x.at[i][j]);
    }
  };
  GS_FOR(int k = 0; k < N; ++k) {
    const V length = copysign(sqrt(column_product(a, k, a, k, k)), a.at[k][k]);
    a.at[k][k] = a.at[k][k] + length;
    weights[k] = select(abs(length) > negligible<V>(), V(1) / (length * a.at[k][k]), V(0));
    q.at[k][k] = -copysign(V(1), length);
    reflect(k, a, k + 1);
  }
  GS_FOR(int k = N - 1; k >= 0; --k) reflect(k, q, k);
  return q;
}

template <class V, int M, int N>
struct SingularSystem {
  V values[N];
  Matrix<V, M, N> left;
  Matrix<V, N, N> right;
};

// For M >= N. It turns pairs of columns until all are orthogonal, and so never squares the matrix.
template <class V, int M, int N>
GS_INLINE SingularSystem<V, M, N> svd(Matrix<V, M, N> a) {
  const V scale = normalize(a);
  SingularSystem<V, M, N> result{{}, {}, identity_matrix<V, N, N>()};
  bool has_turned = true;
  for (int sweep = 0; has_turned && sweep < kMaxSweeps; ++sweep) {
    has_turned = false;
    GS_FOR(int p = 0; p < N; ++p) {
      GS_FOR(int q = p + 1; q < N; ++q) {
        const V first = column_product(a, p, a, p), second = column_product(a, q, a, q);
        const V mixed = column_product(a, p, a, q);
        const V rounding = V(M + 1) * rounding_unit<V>() * sqrt(first * second);
        const auto is_needed = abs(mixed) > at_least(rounding, negligible<V>());
        if (!any(is_needed)) continue;
        has_turned = true;
        const Rotation<V> turn(first, mixed, second, is_needed);
        turn.apply_to_columns(a, p, q);
        turn.apply_to_columns(result.right, p, q);
      }
    }
  }
  GS_FOR(int j = 0; j < N; ++j) result.values[j] = sqrt(column_product(a, j, a, j)) * scale;
  sort_columns<true>(result.values, a, result.right);
  result.left = orthonormal_columns(a);
  spoil(result.left, scale);
  spoil(result.right, scale);
  return result;
}

}  // namespace gs::GS_TARGET

#undef GS_FOR
#undef GS_NOINLINE
