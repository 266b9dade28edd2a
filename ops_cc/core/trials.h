// Holds a GPU's results against the host's, before any work is trusted to it.
#pragma once

#include <mutex>
#include <optional>

#include "core/placement.h"

namespace gs {

// For one card. Each verdict is what has gone wrong, or is empty, and is reached just once.
class Trials {
 public:
  std::string of_engines(Device& host, Placement::Gpu& gpu);
  // Of the forms of one kind of kernel. They need the compilers, and pass where those are missing.
  std::string of_kernels(Device& host, Placement::Gpu& gpu, Executable::Kind kind);

 private:
  using Verdict = std::optional<std::string>;
  std::string cached(Verdict& verdict, const std::function<std::string()>& reach);

  std::mutex mutex_;
  Verdict engines_, nests_, launches_;
};

}  // namespace gs
