// How the core's ops, shapes and attributes are spelled in TensorFlow.
#pragma once

#include "core/op.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace gs::tf {

inline std::string type_name(const Op& op) { return "Gradsmith" + op.name; }
inline constexpr char kKernelTypeName[] = "GradsmithKernel";
// The same for CUDA source, with the sizes of the launch as an input of its own, on the host.
inline constexpr char kLaunchTypeName[] = "GradsmithLaunch";
// It gives a state as a tf.random.Generator holds one: two words of the counter, and then the key.
inline constexpr char kRandomReserveTypeName[] = "GradsmithRandomReserve";
inline constexpr int kRandomStateLength = 3;

// `Context` is a shape function's or a kernel constructor's.
template <class Context>
absl::Status read_attributes(const Op& op, Context* context, Attributes& attributes) {
  attributes = op.defaults;
  for (auto& entry : attributes) {
    const auto read = [&](auto& value) { return context->GetAttr(entry.first, &value); };
    TF_RETURN_IF_ERROR(std::visit(read, entry.second));
  }
  return absl::OkStatus();
}

// Runs code of the core, whose exceptions must not reach TensorFlow.
template <class Body>
absl::Status guarded(const std::string& name, const Body& body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const InvalidArgument& error) {
    return absl::InvalidArgumentError(error.what());
  } catch (const absl::Status& status) {
    return status;
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(name + ": out of memory");
  } catch (const Unavailable& error) {
    return absl::FailedPreconditionError(name + ": " + error.what());
  } catch (const Interrupted& error) {
    return absl::CancelledError(name + ": " + error.what());
  } catch (const std::exception& error) {
    return absl::InternalError(name + ": " + error.what());
  }
}

using tensorflow::shape_inference::InferenceContext;

// Nothing, if not even the rank is known.
std::optional<Shape> input_shape(InferenceContext* context, int input);
void set_output_shape(InferenceContext* context, int output, const Shape& shape);

}  // namespace gs::tf
