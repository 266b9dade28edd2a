// What lowering.cc writes into a computation, and handlers.cc reads when XLA runs it.
#pragma once

namespace gs::xla {

// The target for the core's ops. A call has the op's own attributes and kOpAttribute. An input of
// Role::kSize is an attribute too, since it must be on the host.
inline constexpr char kOpTarget[] = "gradsmith_op";
inline constexpr char kOpAttribute[] = "op";

// The target for users' kernels, with the attributes "graph" and "label".
inline constexpr char kKernelTarget[] = "gradsmith_kernel";
// If the sizes of a launch are known by then, they are an attribute too, beside their operand's
// number.
inline constexpr char kSizesAttribute[] = "sizes", kSizesOperandAttribute[] = "sizes_operand";

}  // namespace gs::xla
