// The way in for a framework's call on a GPU. Every build has it, also one made without nvcc.
#pragma once

#include "cpu/backends.h"

namespace gs::cuda {

// Memory on the GPU that is ordered on the call's stream. It throws std::bad_alloc.
using Allocator = std::function<std::shared_ptr<void>(int64_t bytes)>;

// On the card whose context is current.
Placement place(cpu::Host host, void* stream, Allocator allocator);

}  // namespace gs::cuda
