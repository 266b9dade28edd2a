// The kernels of the op Network, which also serve a narrow Dense.
#pragma once

#include "core/op.h"

namespace gs {

inline bool is_narrow(int64_t width) { return 1 <= width && width <= kMaxNetworkWidth; }

// The activations are named one for each layer, with commas between.
void run_layers(Call& call, const std::string& activations);
void run_layers_backward(Call& call, const std::string& activations);

}  // namespace gs
