// Lengths that are compiled in, or given at run time.
#pragma once

#include <vector>

#include "core/shape.h"

namespace gs {

// A length that is compiled in, or else the number of one that is given at run time.
struct Dimension {
  bool is_fixed;
  int64_t value;
};
using Dimensions = std::vector<Dimension>;

// The values of the lengths that are given at run time. Any may be kUnknown.
using Lengths = std::vector<int64_t>;

inline int64_t length_of(Dimension dimension, const Lengths& lengths) {
  return dimension.is_fixed ? dimension.value : lengths[dimension.value];
}

inline Shape shape_of(const Dimensions& dimensions, const Lengths& lengths) {
  Shape shape;
  for (const Dimension dimension : dimensions) shape.push_back(length_of(dimension, lengths));
  return shape;
}

inline void lengths_into(int64_t* to, const Dimensions& dimensions, const Lengths& lengths) {
  for (const Dimension dimension : dimensions) *to++ = length_of(dimension, lengths);
}

}  // namespace gs
