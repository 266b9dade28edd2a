// The mean, or if kIsNorm the norm, along the axis kAxis of a matrix of kSide x kSide.
//
// The gradient of a row is written while that is in cache. A norm may overflow here.
#include "rows.h"

namespace gs::GS_TARGET {

static_assert(kSide % 4 == 0);

GS_INLINE V add_term(V x, V sum) { return kIsNorm ? fma(x, x, sum) : x + sum; }
GS_INLINE V result_of(V sum) { return kIsNorm ? sqrt(sum) : sum / kSide; }
GS_INLINE V scale_of(V upstream, V result) { return upstream / (kIsNorm ? result : V(kSide)); }

GS_INLINE void write_gradient(V scale, const T* x, T* dx, int lanes) {
  (kIsNorm ? scale * load(x, lanes) : scale).store(dx, lanes);
}

void reduce_rows(const T* upstream, const T* x, T* y, T* dx) {
#pragma omp parallel for
  for (int i = 0; i < kSide; ++i) {
    const V sum = fold_row(0, std::plus<V>(), [&](V sum, int j, int lanes) {
      return add_term(load(x + i * kSide + j, lanes), sum);
    });
    const V result = result_of(sum), scale = scale_of(upstream[i], result);
    y[i] = result.lanes[0];
    along_row([&](int j, int lanes) {
      write_gradient(scale, x + i * kSide + j, dx + i * kSide + j, lanes);
    });
  }
}

void reduce_columns(const T* upstream, const T* x, T* y, T* dx) {
  Matrix<1, kSide> total = {};
#pragma omp parallel
  {
    Matrix<1, kSide> own = {};
#pragma omp for nowait
    for (int i = 0; i < kSide; i += 4) {
      along_row([&](int j, int lanes) {
        V sum = own.at(0, j);
        GS_EACH(k, 4) sum = add_term(load(x + (i + k) * kSide + j, lanes), sum);
        own.at(0, j) = sum;
      });
    }
#pragma omp critical
    own.add_to(total[0]);
#pragma omp barrier
    along_row([&](int j, int lanes) {
      own.at(0, j) = scale_of(load(upstream + j, lanes), result_of(total.at(0, j)));
    });
#pragma omp for nowait
    for (int i = 0; i < kSide; ++i) {
      along_row([&](int j, int lanes) {
        write_gradient(own.at(0, j), x + i * kSide + j, dx + i * kSide + j, lanes);
      });
    }
  }
  along_row([&](int j, int lanes) { result_of(total.at(0, j)).store(y + j, lanes); });
}

GS_LOOP(const T* const* inputs, T* const* outputs) {
  (kAxis == 0 ? reduce_columns : reduce_rows)(inputs[0], inputs[1], outputs[0], outputs[1]);
}

}  // namespace gs::GS_TARGET
