#pragma once

#include <sstream>
#include <stdexcept>

namespace gs {

// The caller's mistake. Any other exception that leaves the core is ours, or the machine's.
struct InvalidArgument : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw InvalidArgument(message.str());
}

}  // namespace gs
