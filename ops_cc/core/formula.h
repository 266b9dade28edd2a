// Run-time names for the formulas in math/.
#pragma once

#include "math/catalog.h"

namespace gs {

// A position in math::Formulas.
enum class Formula : int {};

template <class F>
constexpr Formula formula_of() {
  constexpr int index = math::position<F>(math::Formulas{});
  static_assert(index >= 0, "add the formula to a list that math/catalog.h joins");
  return Formula{index};
}

template <class F>
inline constexpr Formula kFormula = formula_of<F>();

inline constexpr Formula kIdentity = kFormula<math::Identity>;

}  // namespace gs
