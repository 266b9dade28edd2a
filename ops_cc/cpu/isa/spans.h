// Loops over one block: formulas, broadcasting and conversions.
#pragma once

#include "cpu/kernels.h"
#include "math/catalog.h"
#include "math/half.h"
#include "math/simd/exponential.h"
#include "math/simd/trigonometric.h"

namespace gs::GS_TARGET {

template <class T, class F>
void apply(const T* const* inputs, T* out, int64_t count) {
  const T* from[F::arity];
  for (int i = 0; i < F::arity; ++i) from[i] = inputs[i];
  for (int64_t at = 0; at < count; at += kLanes<T>) {
    Vec<T> values[F::arity];
#pragma GCC unroll 4
    for (int i = 0; i < F::arity; ++i) values[i] = Vec<T>::load(from[i] + at);
    evaluate<F>(values).store(out + at);
  }
}

template <class T, class Members>
struct FormulaTable;

template <class T, class... F>
struct FormulaTable<T, List<F...>> {
  static constexpr void (*spans[])(const T* const*, T*, int64_t) = {apply<T, F>...};
};

template <class T>
void expand(const T* from, int64_t rows, int64_t row_stride, int64_t columns, int64_t column_stride,
            T* out) {
  using V = Vec<T>;
  const auto for_rows = [&](auto copy_row) {
    for (int64_t row = 0; row < rows; ++row) copy_row(from + row * row_stride, out + row * columns);
  };
  if (column_stride == 0) {
    for_rows([&](const T* source, T* target) {
      const V value = *source;
      for (int64_t at = 0; at < columns; at += kLanes<T>) value.store(target + at);
    });
  } else if (column_stride == 1) {
    const int64_t last = (columns - 1) / kLanes<T> * kLanes<T>;
    for_rows([&](const T* source, T* target) {
      for (int64_t at = 0; at < last; at += kLanes<T>) V::load(source + at).store(target + at);
      V::load(source + last, columns - last).store(target + last);
    });
  } else {
    for_rows([&](const T* source, T* target) {
      for (int64_t at = 0; at < columns; ++at) target[at] = source[at * column_stride];
    });
  }
}

// The compiler vectorises these.
template <class From, class To>
void convert_truth(const From* __restrict from, int64_t count, To* __restrict out) {
  for (int64_t i = 0; i < count; ++i) out[i] = from[i] != 0 ? 1 : 0;
}

template <class Half>
void widen(const uint16_t* from, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) out[i] = Half::widen(from[i]);
}

template <class Half>
void narrow(const float* from, int64_t count, uint16_t* out) {
  for (int64_t i = 0; i < count; ++i) out[i] = Half::narrow(from[i]);
}

}  // namespace gs::GS_TARGET
