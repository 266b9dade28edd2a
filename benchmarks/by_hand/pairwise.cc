// The sum over j of exp(-|x[i] - y[j]|^2) w[j], for kPoints of kCoordinates on each side.
//
// The distances come from differences, once. With g for the gradient of each, those of the points
// are two plain products: 2 (x sum(g) - g y) for x, and likewise for y.
#include "product.h"

namespace gs::GS_TARGET {

constexpr int kBlock = 64, kBlocks = kPoints / kBlock;
static_assert(kPoints % kBlock == 0 && kCoordinates % kWidth == 0);
// A spare line in each row keeps a column from falling into a few sets of the cache.
constexpr int kSpare = 64 / sizeof(T);
using Points = Matrix<kBlock, kCoordinates + kSpare>;

struct Columns {
  Points y;
  Matrix<kCoordinates, kBlock + kSpare> transposed;
};

// What is summed for a block of points of either side.
struct Sums {
  Points products;
  T gradients[kBlock], weights[kBlock];

  // Adds the points' gradient.
  void finish(const T* points, T* total) {
    for (int i = 0; i < kBlock; ++i, points += kCoordinates, total += kCoordinates) {
      for (int k = 0; k < kCoordinates; k += kWidth) {
        const V share = 2 * (V::load(points + k) * gradients[i] - products.at(i, k));
        (V::load(total + k) + share).store(total + k);
      }
    }
  }
};

void read(const T* from, Points& to) {
  for (int i = 0; i < kBlock; ++i) std::copy_n(from + i * kCoordinates, kCoordinates, to[i]);
}

void meet(Points& x, const T* upstream, Columns& columns, const T* w, Sums& of_x, Sums& of_y) {
  Matrix<kBlock, kBlock + kSpare> g;
  contract<kBlock, kCoordinates, kBlock>(
      [&](int64_t i, int64_t k, int64_t j, V sum) {
        const V difference = x[i][k] - columns.transposed.at(k, j);
        return fma(difference, difference, sum);
      },
      [&](int i, int j, V sum) { g.at(i, j) = sum; });
  for (int i = 0; i < kBlock; ++i) {
    V sum = 0;
    for (int j = 0; j < kBlock; j += kWidth) {
      const V closeness = exp(-g.at(i, j)), term = closeness * V::load(w + j);
      sum = sum + term, g.at(i, j) = -upstream[i] * term;
      fma(V(upstream[i]), closeness, V::load(of_y.weights + j)).store(of_y.weights + j);
    }
    of_x.weights[i] += sum_of(sum);
  }
  multiply<kBlock, kBlock, kCoordinates>(g, columns.y, [&](int i, int k, V sum) {
    of_x.products.at(i, k) = of_x.products.at(i, k) + sum;
  });
  add_transposed_product<kBlock, kBlock, kCoordinates>(g, x, of_y.products);
}

GS_LOOP(const T* const* inputs, T* const* outputs) {
  const T *upstream = inputs[0], *x = inputs[1], *y = inputs[2], *w = inputs[3];
  T *value = outputs[0], *dx = outputs[1], *dy = outputs[2], *dw = outputs[3];
  std::fill_n(dx, kPoints * kCoordinates, 0), std::fill_n(dy, kPoints * kCoordinates, 0);
  std::fill_n(dw, kPoints, 0);
  const std::unique_ptr<Columns[]> columns(new Columns[kBlocks]);
#pragma omp parallel
  {
#pragma omp for
    for (int n = 0; n < kBlocks; ++n) {
      read(y + n * kBlock * kCoordinates, columns[n].y);
      for (int j = 0; j < kBlock; ++j) {
        for (int k = 0; k < kCoordinates; ++k) columns[n].transposed[k][j] = columns[n].y[j][k];
      }
    }
    std::vector<Sums> of_y(kBlocks);
#pragma omp for schedule(dynamic) nowait
    for (int row = 0; row < kPoints; row += kBlock) {
      Points points;
      Sums of_x = {};
      read(x + row * kCoordinates, points);
      for (int n = 0; n < kBlocks; ++n) {
        meet(points, upstream + row, columns[n], w + n * kBlock, of_x, of_y[n]);
      }
      for (int i = 0; i < kBlock; ++i) {
        value[row + i] = of_x.weights[i], of_x.gradients[i] = -upstream[row + i] * value[row + i];
      }
      of_x.finish(x + row * kCoordinates, dx + row * kCoordinates);
    }
#pragma omp critical
    for (int column = 0; column < kPoints; column += kBlock) {
      Sums& sums = of_y[column / kBlock];
      for (int j = 0; j < kBlock; ++j) {
        dw[column + j] += sums.weights[j], sums.gradients[j] = -w[column + j] * sums.weights[j];
      }
      sums.finish(y + column * kCoordinates, dy + column * kCoordinates);
    }
  }
}

}  // namespace gs::GS_TARGET
