// The calls that the native check makes.
#pragma once

#include "core/op.h"

namespace gs::check {

struct Case {
  const Op* op;
  Shapes shapes;  // An input of Role::kSize has its value as its one dimension.
  Attributes attributes;
  int64_t index_limit = 1;  // Indices are drawn from [0, index_limit).
};

// Good calls of every op that is no gradient op, on about rows x columns elements.
std::vector<Case> cases(int64_t rows, int64_t columns);

// Calls of every op on tiny shapes and attributes, drawn at random. Most of them are wrong.
std::vector<Case> random_cases(int count_per_op);

}  // namespace gs::check
