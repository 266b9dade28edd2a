// The maximum, or if kIsSoft the logsumexp, of each row of a matrix of kSide x kSide.
//
// Both gradients are weights divided by their sum: of the ties, or of the exponentials.
#include "rows.h"

namespace gs::GS_TARGET {

GS_INLINE V weight_of(V x, V peak) {
  return kIsSoft ? exp_of_nonpositive(x - peak) : kept(x == peak, V(1));
}

GS_LOOP(const T* const* inputs, T* const* outputs) {
#pragma omp parallel for
  for (int i = 0; i < kSide; ++i) {
    const auto x = [row = inputs[1] + i * kSide](int j, int lanes) {
      const V values = load(row + j, lanes);
      return lanes == kWidth ? values : select(Mask<T>::first(lanes), values, V(-GS_INFINITY));
    };
    const auto larger = [](V a, V b) { return at_least(a, b); };
    const V peak = fold_row(-GS_INFINITY, larger,
                            [&](V peak, int j, int lanes) { return larger(peak, x(j, lanes)); });
    Matrix<1, kSide> weights;
    const V sum = fold_row(0, std::plus<V>(), [&](V sum, int j, int lanes) {
      return sum + (weights.at(0, j) = weight_of(x(j, lanes), peak));
    });
    outputs[0][i] = (kIsSoft ? peak + log(sum) : peak).lanes[0];
    const V scale = inputs[0][i] / sum;
    T* const dx = outputs[1] + i * kSide;
    along_row([&](int j, int lanes) { (scale * weights.at(0, j)).store(dx + j, lanes); });
  }
}

}  // namespace gs::GS_TARGET
