// What a formula is, and compile-time lists of them.
//
// A formula is a struct with an `arity` and a `value` of that many values. One that is an op adds
// a `name` and, for each input i, `grad<i>(d, inputs...)`: its gradient for the upstream gradient
// d.
#pragma once

#include "math/arithmetic.h"

namespace gs::GS_TARGET {

template <int kArity>
struct Arity {
  static constexpr int arity = kArity;
  // Bit i: the gradient of input i is the upstream gradient itself, and needs no copy.
  static constexpr int passes_upstream = 0;
  // How many leading inputs are boolean. Formulas see them as 0 and 1.
  static constexpr int conditions = 0;
};

using Unary = Arity<1>;
using Binary = Arity<2>;
using Ternary = Arity<3>;

// The gradient of one input of F, as a formula of its own.
template <class F, int kInput>
struct Gradient : Arity<F::arity + 1> {
  template <class V, class... Inputs>
  static GS_INLINE V value(V d, Inputs... inputs) {
    if constexpr (kInput == 0) {
      return F::grad0(d, inputs...);
    } else if constexpr (kInput == 1) {
      return F::grad1(d, inputs...);
    } else {
      return F::grad2(d, inputs...);
    }
  }
};

// F's value on inputs[0] to inputs[F::arity - 1].
template <class F, class V, class... Taken>
GS_INLINE V evaluate(const V* inputs, Taken... taken) {
  if constexpr (sizeof...(Taken) == F::arity) {
    return F::value(taken...);
  } else {
    return evaluate<F>(inputs, taken..., inputs[sizeof...(Taken)]);
  }
}

template <class... Members>
struct List {
  static constexpr int size = sizeof...(Members);
};

template <class... A, class... B>
constexpr List<A..., B...> operator+(List<A...>, List<B...>) {
  return {};
}

template <class... Lists>
using Join = decltype((List<>{} + ... + Lists{}));

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

// The position of F in a list, or -1.
template <class F, class... Members>
constexpr int position(List<Members...>) {
  constexpr bool matches[] = {kSame<F, Members>...};
  for (int i = 0; i < int{sizeof...(Members)}; ++i) {
    if (matches[i]) return i;
  }
  return -1;
}

template <class F, int kInput = F::conditions>
constexpr auto gradients_of() {
  if constexpr (kInput == F::arity) {
    return List<>{};
  } else {
    return List<Gradient<F, kInput>>{} + gradients_of<F, kInput + 1>();
  }
}

template <class... Ops>
constexpr auto gradients_of(List<Ops...>) {
  return (List<>{} + ... + gradients_of<Ops>());
}

template <class Ops>
using Gradients = decltype(gradients_of(Ops{}));

}  // namespace gs::GS_TARGET
