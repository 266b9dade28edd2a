#pragma once

#include <sstream>
#include <stdexcept>

namespace gs {

// The caller's mistake. Any other exception that leaves the core is ours, or the machine's.
struct InvalidArgument : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Something that the job needs is missing from this machine or process.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// By Ctrl-C, or another signal whose handler raised an exception.
struct Interrupted : std::runtime_error {
  Interrupted() : std::runtime_error("interrupted") {}
};

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw InvalidArgument(message.str());
}

// Runs `body`, and puts a name before whatever it rejects.
template <class Body>
auto naming_errors(const std::string& name, const Body& body) {
  try {
    return body();
  } catch (const InvalidArgument& error) {
    reject(name, ": ", error.what());
  }
}

}  // namespace gs
