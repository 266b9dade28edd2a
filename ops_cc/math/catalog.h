// Every formula that the engines are compiled for. A formula's number is its position here.
#pragma once

#include "math/activations.h"
#include "math/binary.h"
#include "math/hyperbolic.h"
#include "math/special.h"
#include "math/steps.h"
#include "math/unary.h"

namespace gs::GS_TARGET {

using DifferentiableOps = Join<UnaryOps, BinaryOps, HyperbolicOps, SpecialOps, ActivationOps>;

using Formulas =
    Join<List<Identity, DefaultLeakyRelu, Gradient<DefaultLeakyRelu, 0>>, DifferentiableOps,
         Gradients<DifferentiableOps>, ComparisonOps, FoldedSteps, MappedSteps>;

// Whether a reduction may run over F. CUDA compiles a kernel for each, so the set is kept small.
template <class F>
inline constexpr bool kFoldable =
    position<F>(List<Identity, Abs, Square, Multiply, Up, Equal>{} + FoldedSteps{}) >= 0;
template <class F, int kInput>
inline constexpr bool kFoldable<Gradient<F, kInput>> = F::arity > 1;

}  // namespace gs::GS_TARGET
