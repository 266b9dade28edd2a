#pragma once

#include <string>
#include <vector>

namespace gs::check {

// Holds the CUDA code of each kernel that tools/emit_kernels.py wrote to its C++ code. Gives
// whether each call passed.
std::vector<bool> check_programs(const std::string& sources, const std::string& compiled);

}  // namespace gs::check
