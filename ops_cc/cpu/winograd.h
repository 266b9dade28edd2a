// Convolutions with filters of 3 x 3, and their gradients, by Winograd's method F(2 x 2, 3 x 3).
//
// A tile of 2 x 2 outputs takes 16 products for each pair of channels, where the direct sum
// takes 36. Sums and halves map a tile's pixels, and the filters, to squares of 4 x 4 points. At
// each point a product of matrices sums over the channels, and more sums map the results back.
//
// That rounds about as much as the direct sum does, but the error of a filter's gradient goes by
// its largest tap. An output depends on its own window alone. Equal windows may differ in the last
// bit, so this is for results whose ties do not matter. What meets a NaN or an infinity, and a
// filter with a weight of 0, takes the direct sum.
#pragma once

#include "cpu/contraction.h"

namespace gs::cpu {

// Null unless the axes are those of such a convolution, with channels enough to gain.
template <class T>
std::unique_ptr<Contractor<T>> winograd_contractor(const Kernels<T>& kernels,
                                                   const ContractedAxes& axes);

}  // namespace gs::cpu
