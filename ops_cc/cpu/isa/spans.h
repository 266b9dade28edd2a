// Loops over one block: formulas, broadcasting and conversions.
#pragma once

#include "cpu/isa/unrolling.h"
#include "cpu/kernels.h"
#include "math/catalog.h"
#include "math/half.h"
#include "math/simd/exponential.h"
#include "math/simd/trigonometric.h"

namespace gs::GS_TARGET {

// The chain of an exponential is so long that the processor cannot see past it to the next vector.
// The compiler interleaves those of a group.
using Chains = Join<FusedActivations, List<Exp, Erf>>;

// The vectors that a formula takes in one step. A long one gains nothing for the longer code.
template <class F>
inline constexpr int kGroup =
    position<F>(Chains{} + Gradients<Chains>{} + List<ShiftedExp>{}) >= 0 ? cpu::kMaxGroup
    : position<F>(Join<SpecialOps, HyperbolicOps>{} +
                  Gradients<Join<SpecialOps, HyperbolicOps>>{}) >= 0
        ? 1
        : 2;

// The ragged end goes through the same formula as the rest, so a value does not depend on its
// position.
template <class T, class F>
void apply(const cpu::Stream<T>* inputs, T* out, int64_t count) {
  using V = Vec<T>;
  constexpr int kStep = kGroup<F> * kLanes<T>;
  const T* from[F::arity];
  int64_t stride[F::arity], ahead[F::arity];
  GS_UNROLLED(i, F::arity) {
    from[i] = inputs[i].values, stride[i] = !inputs[i].repeats, ahead[i] = inputs[i].bytes_to_next;
  }
  V values[F::arity];
  for (; kGroup<F> > 1 && count >= kStep; count -= kStep, out += kStep) {
    V results[kGroup<F>];
    GS_UNROLLED(v, kGroup<F>) {
      GS_UNROLLED(i, F::arity) values[i] = V::load(from[i] + v * kLanes<T>);
      results[v] = evaluate<F>(values);
    }
    GS_UNROLLED(i, F::arity) {
      prefetch_vectors<kGroup<F>>(from[i], ahead[i]);
      from[i] += stride[i] * kStep;
    }
    prefetch_vectors<kGroup<F>>(out, cpu::kBlockBytes);
    GS_UNROLLED(v, kGroup<F>) results[v].store(out + v * kLanes<T>);
  }
  for (; count > 0; count -= kLanes<T>, out += kLanes<T>) {
    const int present = count < kLanes<T> ? count : kLanes<T>;
    GS_UNROLLED(i, F::arity) {
      values[i] = V::load(from[i], present);
      from[i] += stride[i] * kLanes<T>;
    }
    evaluate<F>(values).store(out, present);
  }
}

template <class T, class Members>
struct FormulaTable;

template <class T, class... F>
struct FormulaTable<T, List<F...>> {
  static constexpr void (*spans[])(const cpu::Stream<T>*, T*, int64_t) = {apply<T, F>...};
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
