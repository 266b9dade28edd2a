// NVIDIA's libraries are found at run time, so that a build needs none of them, and loads anywhere.
#pragma once

#include <stdexcept>
#include <string>

#include "core/error.h"

namespace gs::cuda {

enum class Library { kDriver, kBlas };

// Null if the process lacks the library, or that lacks the function. The emulator has its own.
void* find_function(Library library, const char* name);

// A function of such a library. Like all of them it gives a status, which is 0 for success.
template <class... Parameters>
class Function {
 public:
  Function(Library library, const char* name)
      : name_(name),
        pointer_(reinterpret_cast<int (*)(Parameters...)>(find_function(library, name))) {}

  explicit operator bool() const { return pointer_; }
  const char* name() const { return name_; }

  int operator()(Parameters... arguments) const {
    if (!pointer_) throw Unavailable(std::string("NVIDIA's driver is missing, or lacks ") + name_);
    return pointer_(arguments...);
  }

 private:
  const char* name_;
  int (*pointer_)(Parameters...);
};

}  // namespace gs::cuda
