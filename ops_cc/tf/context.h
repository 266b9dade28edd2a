// TensorFlow's tensors and devices, as the core sees them.
#pragma once

#include "cpu/backends.h"
#include "cpu/memory.h"
#include "gpu.h"
#include "tensorflow/core/framework/allocation_description.pb.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/tensor_float_32_utils.h"
#include "tensorflow/core/platform/threadpool.h"
#include "tensorflow/core/util/determinism.h"
#include "tf/definitions.h"
#include "tsl/profiler/lib/traceme.h"
#include "xla/stream_executor/stream.h"

namespace gs::tf {

using tensorflow::OpKernelContext;

inline void throw_if_error(const absl::Status& status) {
  if (!status.ok()) throw status;
}

inline DType to_dtype(tensorflow::DataType dtype) {
  switch (dtype) {
    case tensorflow::DT_BOOL:
      return DType::kBool;
    case tensorflow::DT_INT32:
      return DType::kInt32;
    case tensorflow::DT_INT64:
      return DType::kInt64;
    case tensorflow::DT_HALF:
      return DType::kFloat16;
    case tensorflow::DT_BFLOAT16:
      return DType::kBFloat16;
    case tensorflow::DT_FLOAT:
      return DType::kFloat32;
    default:
      return DType::kFloat64;  // The signatures admit nothing else.
  }
}

inline Tensor view_of(const tensorflow::Tensor& tensor) {
  return {tensor.data(), to_dtype(tensor.dtype()), Shape::of(tensor.shape().dim_sizes())};
}

// TensorShape's constructor would abort on a size that overflows.
inline tensorflow::TensorShape to_tensor_shape(const Shape& shape) {
  tensorflow::TensorShape result;
  const absl::Span<const int64_t> dims(shape.begin(), shape.rank());
  if (!tensorflow::TensorShape::BuildTensorShape(dims, &result).ok() ||
      shape.size() > kMaxElements) {
    reject("a result of shape ", shape, " is too large");
  }
  return result;
}

// `create` takes a constructor's context, and gives a new OpKernel.
template <class Maker>
void register_kernel(tensorflow::KernelDefBuilder& definition, Maker create) {
  struct Factory final : tensorflow::kernel_factory::OpKernelFactory {
    explicit Factory(Maker create) : create(create) {}
    tensorflow::OpKernel* Create(tensorflow::OpKernelConstruction* context) override {
      return create(context);
    }
    Maker create;
  };
  tensorflow::kernel_factory::OpKernelRegistrar(definition.Build(), "Gradsmith",
                                                std::make_unique<Factory>(create));
}

// The number of the input that holds the sizes of a launch, if the op has one.
inline std::optional<int> sizes_input_of(const tensorflow::OpKernel& kernel) {
  int first, end;
  return kernel.InputRange("sizes", &first, &end).ok() ? std::optional(first) : std::nullopt;
}

inline Tensors inputs_of(OpKernelContext* context) {
  Tensors inputs;
  inputs.reserve(context->num_inputs());
  for (int i = 0; i < context->num_inputs(); ++i) inputs.push_back(view_of(context->input(i)));
  return inputs;
}

// The memory of a tensor, from the core's allocator.
class HostBuffer final : public tensorflow::TensorBuffer {
 public:
  HostBuffer(std::shared_ptr<void> memory, size_t bytes)
      : TensorBuffer(memory.get()), memory_(std::move(memory)), bytes_(bytes) {}

  size_t size() const override { return bytes_; }
  TensorBuffer* root_buffer() override { return this; }
  void FillAllocationDescription(tensorflow::AllocationDescription* description) const override {
    description->set_requested_bytes(bytes_);
    description->set_allocator_name("gradsmith");
  }

 private:
  std::shared_ptr<void> memory_;
  size_t bytes_;
};

class ContextOutputs final : public Outputs {
 public:
  explicit ContextOutputs(OpKernelContext* context, absl::Span<const int> unread = {})
      : context_(context), unread_(unread) {}

  bool is_read(int output) const override {
    return context_->output_required(output) && !std::count(unread_.begin(), unread_.end(), output);
  }

  Tensor allocate(int output, const Shape& shape, int reusable) override {
    const tensorflow::TensorShape dims = to_tensor_shape(shape);
    tensorflow::Tensor* tensor = nullptr;
    for (int input = 0; reusable != kNoInput && input < context_->num_inputs(); ++input) {
      const bool is_offered = reusable == kAnyInput || reusable == input;
      if (is_offered && context_->forward_input_to_output_with_shape(input, output, dims, &tensor))
        return view_of(*tensor);
    }
    const tensorflow::DataType dtype = context_->expected_output_dtype(output);
    const int64_t bytes = shape.size() * size_of(to_dtype(dtype));
    if (bytes >= cpu::kMinKeptBytes && may_lie_anywhere(output)) {
      tensorflow::core::RefCountPtr<tensorflow::TensorBuffer> buffer(
          new HostBuffer(cpu::allocate_aligned(bytes), bytes));
      context_->set_output(output, tensorflow::Tensor(dtype, dims, std::move(buffer)));
      return view_of(*context_->mutable_output(output));
    }
    throw_if_error(context_->allocate_output(output, dims, &tensor));
    return view_of(*tensor);
  }

  bool share(int input, int output, const Shape& shape) override {
    tensorflow::Tensor alias;
    if (!alias.CopyFrom(context_->input(input), to_tensor_shape(shape))) return false;
    context_->set_output(output, std::move(alias));
    return true;
  }

 private:
  // On the host, and bound for no GPU, network card or collective.
  bool may_lie_anywhere(int output) const {
    const tensorflow::AllocatorAttributes wanted = context_->output_alloc_attr(output);
    return !context_->device()->tensorflow_accelerator_device_info() && !wanted.gpu_compatible() &&
           !wanted.nic_compatible() && wanted.scope_id == 0;
  }

  OpKernelContext* context_;
  absl::Span<const int> unread_;
};

inline cpu::Host host_with(cpu::Threads threads) {
  return {std::move(threads), tensorflow::OpDeterminismRequired(),
          tensorflow::tensor_float_32_execution_enabled(), /*tests_gpu=*/true};
}

inline cpu::Host host_of(OpKernelContext* context) {
  const auto* pool = context->device()->tensorflow_cpu_worker_threads();
  // TensorFlow's pools flush subnormals to zero, as our kernels do.
  const auto schedule = [pool](std::function<void()> work) {
    pool->workers->Schedule(std::move(work));
  };
  return host_with({pool->num_threads, schedule});
}

// Shows a run in TensorFlow's profiler, which by itself passes over an op that is not expensive.
inline tsl::profiler::TraceMe trace_of(const tensorflow::OpKernel& kernel,
                                       const std::string& label) {
  return tsl::profiler::TraceMe([&] {
    return "gradsmith " + label + " (" + kernel.name() + ":" + kernel.type_string() + ")";
  });
}

using Placer = Placement (*)(OpKernelContext*);

inline Placement on_cpu(OpKernelContext* context) {
  return cpu::current_backend().place(host_of(context));
}

inline Placement on_gpu(OpKernelContext* context) {
  void* stream = context->op_device_context()->stream()->platform_specific_handle().stream;
  return cuda::place(host_of(context), stream, [context](int64_t bytes) {
    const auto buffer = std::make_shared<tensorflow::Tensor>();
    if (!context->allocate_temp(tensorflow::DT_UINT8, to_tensor_shape({bytes}), buffer.get())
             .ok()) {
      throw std::bad_alloc();
    }
    return std::shared_ptr<void>(buffer, buffer->data());
  });
}

}  // namespace gs::tf
