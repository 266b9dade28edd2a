// Generated code includes this too, so it needs no header that is slow to compile.
#pragma once

#include <stdint.h>

namespace gs {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace gs
