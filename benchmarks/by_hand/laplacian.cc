// The mean of (Laplacian - 1)^2 over kRows points in the plane, for kLayers of kUnits with tanh and
// a last layer of one unit without a bias.
//
// Four values go through each layer: the value, its two slopes, and the Laplacian itself, which is
// one fewer than with both second derivatives. They lie below each other, so one product takes all.
#include "layer.h"

namespace gs::GS_TARGET {

constexpr int kPoints = 16;
static_assert(kRows % kPoints == 0);
// The first row of each part.
constexpr int kByX = kPoints, kByY = 2 * kPoints, kLaplacian = 3 * kPoints;

using Dense = Layer<4 * kPoints>;
using Strip = Dense::Strip;

template <class Visit>
GS_INLINE void for_vectors(Visit visit) {
  for (int i = 0; i < kPoints; ++i) {
    for (int j = 0; j < kUnits; j += kWidth) visit(i, j);
  }
}

void activate(Strip& z, Strip& y) {
  for_vectors([&](int i, int j) { y.at(i, j) = tanh(z.at(i, j)); });
  for_vectors([&](int i, int j) {
    const V value = y.at(i, j), slope = fma(-value, value, V(1));
    const V zx = z.at(kByX + i, j), zy = z.at(kByY + i, j);
    y.at(kByX + i, j) = slope * zx, y.at(kByY + i, j) = slope * zy;
    y.at(kLaplacian + i, j) =
        slope * fma(-2 * value, fma(zx, zx, zy * zy), z.at(kLaplacian + i, j));
  });
}

// Turns the gradient of y into that of z.
void through_activation(Strip& z, Strip& y, Strip& d) {
  for_vectors([&](int i, int j) {
    const V value = y.at(i, j), slope = fma(-value, value, V(1));
    const V second = -2 * value * slope, third = -2 * fma(slope, slope, value * second);
    const V zx = z.at(kByX + i, j), zy = z.at(kByY + i, j), zl = z.at(kLaplacian + i, j);
    const V dx = d.at(kByX + i, j), dy = d.at(kByY + i, j), dl = d.at(kLaplacian + i, j);
    const V by_second = fma(dx, zx, fma(dy, zy, dl * zl)), by_third = dl * fma(zx, zx, zy * zy);
    d.at(i, j) = fma(slope, d.at(i, j), fma(second, by_second, third * by_third));
    d.at(kByX + i, j) = fma(2 * second * dl, zx, slope * dx);
    d.at(kByY + i, j) = fma(2 * second * dl, zy, slope * dy);
    d.at(kLaplacian + i, j) = slope * dl;
  });
}

struct Network {
  Matrix<2, kUnits> first, dfirst;
  Matrix<1, kUnits> bias, dbias, last, dlast;
  Dense layers[kLayers - 1];
  Strip z[kLayers], y[kLayers], d[2];
  T loss;

  void forward(const T* points) {
    for_vectors([&](int i, int j) {
      const V wx = first.at(0, j), wy = first.at(1, j);
      z[0].at(i, j) = fma(V(points[2 * i]), wx, fma(V(points[2 * i + 1]), wy, bias.at(0, j)));
      z[0].at(kByX + i, j) = wx, z[0].at(kByY + i, j) = wy;
    });
    for (int n = 0; n < kLayers; ++n) {
      if (n > 0) layers[n - 1].forward<kPoints>(y[n - 1], z[n]);
      activate(z[n], y[n]);
    }
  }

  void score(Strip& top, Strip& dtop) {
    dtop = {};
    for (int i = kLaplacian; i < kLaplacian + kPoints; ++i) {
      V sum = 0;
      for (int j = 0; j < kUnits; j += kWidth) sum = fma(top.at(i, j), last.at(0, j), sum);
      const T error = sum_of(sum) - 1, derror = 2 * error / kRows;
      loss += error * error / kRows;
      for (int j = 0; j < kUnits; j += kWidth) {
        dlast.at(0, j) = fma(V(derror), top.at(i, j), dlast.at(0, j));
        dtop.at(i, j) = derror * last.at(0, j);
      }
    }
  }

  void backward(const T* points) {
    for (int n = kLayers - 1; n >= 0; --n) {
      through_activation(z[n], y[n], d[n % 2]);
      const auto keep = [&below = d[1 - n % 2]](int i, int j, V sum) { below.at(i, j) = sum; };
      if (n > 0) layers[n - 1].backward<kPoints>(y[n - 1], d[n % 2], keep);
    }
    for_vectors([&](int i, int j) {
      dbias.at(0, j) = dbias.at(0, j) + d[0].at(i, j);
      GS_EACH(k, 2) {
        const V term = fma(V(points[2 * i + k]), d[0].at(i, j), d[0].at((k + 1) * kPoints + i, j));
        dfirst.at(k, j) = dfirst.at(k, j) + term;
      }
    });
  }
};

GS_LOOP(const T* const* inputs, T* const* outputs) {
  const T *points = inputs[0], *const *parameters = inputs + 1;
  T &loss = *outputs[0] = 0, *const *gradients = outputs + 1;
  for (int i = 0; i <= 2 * kLayers; ++i) {
    std::fill_n(gradients[i], kUnits * (i == 0 ? 2 : i % 2 || i == 2 * kLayers ? 1 : kUnits), 0);
  }
#pragma omp parallel
  {
    const auto net = std::make_unique<Network>();
    net->first.read(parameters[0]), net->bias.read(parameters[1]);
    for (int n = 1; n < kLayers; ++n)
      net->layers[n - 1].read(parameters[2 * n], parameters[2 * n + 1]);
    net->last.read(parameters[2 * kLayers]);
#pragma omp for nowait
    for (int row = 0; row < kRows; row += kPoints) {
      net->forward(points + 2 * row);
      net->score(net->y[kLayers - 1], net->d[(kLayers - 1) % 2]);
      net->backward(points + 2 * row);
    }
#pragma omp critical
    {
      loss += net->loss;
      net->dfirst.add_to(gradients[0]), net->dbias.add_to(gradients[1]);
      for (int n = 1; n < kLayers; ++n)
        net->layers[n - 1].add_to(gradients[2 * n], gradients[2 * n + 1]);
      net->dlast.add_to(gradients[2 * kLayers]);
    }
  }
}

}  // namespace gs::GS_TARGET
