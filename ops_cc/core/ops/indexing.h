#pragma once

#include "core/device.h"

namespace gs {

// Rejects any of `indices` outside [0, size), calling it by `noun`.
void check_indices(Device& device, const Tensor& indices, int64_t size, const char* noun);
[[noreturn]] void reject_index(const char* noun, int64_t index, int64_t size);

}  // namespace gs
