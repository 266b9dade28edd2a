// kLayers dense layers of kUnits, with tanh after the first kActivated.
//
// A strip of rows goes forward and straight back, so no layer leaves the cache. The slope of tanh
// comes from its value.
#include "layer.h"

namespace gs::GS_TARGET {

constexpr int kStripRows = 64;
static_assert(kRows % kStripRows == 0);

struct Network {
  Layer<kStripRows> layers[kLayers];
  Layer<kStripRows>::Strip values[kLayers + 1], gradients[2];

  // The gradient of what became this vector of values[i].
  GS_INLINE V through_activation(int i, int row, int column, V d) {
    const V y = values[i].at(row, column);
    return i > 0 && i <= kActivated ? d * fma(-y, y, V(1)) : d;
  }

  void run(const T* upstream, const T* x, T* y, T* dx) {
    values[0].read(x);
    for (int i = 0; i < kLayers; ++i) {
      auto& z = values[i + 1];
      layers[i].forward(values[i], z);
      for (int row = 0; row < kStripRows && i < kActivated; ++row) {
        for (int j = 0; j < kUnits; j += kWidth) z.at(row, j) = tanh(z.at(row, j));
      }
    }
    values[kLayers].write(y);

    auto& d = gradients[kLayers % 2];
    d.read(upstream);
    for (int row = 0; row < kStripRows && kActivated == kLayers; ++row) {
      for (int j = 0; j < kUnits; j += kWidth) {
        d.at(row, j) = through_activation(kLayers, row, j, d.at(row, j));
      }
    }
    for (int i = kLayers - 1; i >= 0; --i) {
      layers[i].backward(values[i], gradients[(i + 1) % 2], [this, i](int row, int j, V sum) {
        gradients[i % 2].at(row, j) = through_activation(i, row, j, sum);
      });
    }
    gradients[0].write(dx);
  }
};

GS_LOOP(const T* const* inputs, T* const* outputs) {
  const T *upstream = inputs[0], *x = inputs[1], *const *parameters = inputs + 2;
  T *y = outputs[0], *dx = outputs[1], *const *gradients = outputs + 2;
  for (int i = 0; i < 2 * kLayers; ++i) std::fill_n(gradients[i], kUnits * (i % 2 ? 1 : kUnits), 0);
#pragma omp parallel
  {
    const auto network = std::make_unique<Network>();
    for (int i = 0; i < kLayers; ++i) {
      network->layers[i].read(parameters[2 * i], parameters[2 * i + 1]);
    }
#pragma omp for nowait
    for (int at = 0; at < kRows * kUnits; at += kStripRows * kUnits) {
      network->run(upstream + at, x + at, y + at, dx + at);
    }
#pragma omp critical
    for (int i = 0; i < kLayers; ++i) {
      network->layers[i].add_to(gradients[2 * i], gradients[2 * i + 1]);
    }
  }
}

}  // namespace gs::GS_TARGET
