// The activations that Dense and the networks can fuse, by the names in their attribute.
#pragma once

#include "core/op.h"

namespace gs {

struct Activation {
  const char* name;
  Formula value, gradient;
  // Made of straight pieces. The result then has the slope of the preactivation.
  bool is_piecewise;

  // The gradient from the upstream one, and from the result if it is piecewise or else the slope.
  Formula chain() const { return is_piecewise ? gradient : kFormula<math::Up>; }

  template <class F>
  static constexpr Activation of(const char* name, bool is_piecewise = false) {
    static_assert(math::position<F>(math::FusedActivations{}) >= 0);
    return {name, kFormula<F>, kFormula<math::Gradient<F, 0>>, is_piecewise};
  }
};

inline const Activation& activation_named(const std::string& name) {
  static constexpr Activation kActivations[] = {
      {"linear", kIdentity, kIdentity, true},
      Activation::of<math::Relu>("relu", true),
      Activation::of<math::DefaultLeakyRelu>("leaky_relu", true),
      Activation::of<math::Sigmoid>("sigmoid"),
      Activation::of<math::Tanh>("tanh"),
      Activation::of<math::Softplus>("softplus"),
      Activation::of<math::Silu>("silu"),
      Activation::of<math::Gelu>("gelu"),
  };
  for (const Activation& activation : kActivations) {
    if (name == activation.name) return activation;
  }
  reject("there is no activation '", name, "'");
}

inline const Activation& activation_of(const Attributes& attributes) {
  return activation_named(attributes.get<std::string>("activation"));
}

}  // namespace gs
