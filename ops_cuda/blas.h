// Large products, by the cuBLAS that the process has loaded.
#pragma once

#include "driver.h"

namespace gs::cuda {

// Whether there is a cuBLAS, and it would beat our kernel at this job in one segment.
bool suits_blas(const ProductJob& job);

// Fills c with the product alone, without the bias. If it gives false, it has done nothing.
bool multiply_by_blas(const ProductJob& job, const Card& card, Handle stream, bool allows_tf32);

}  // namespace gs::cuda
