// The one OpKernel behind every op, on both devices.
#include "cpu/backends.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/threadpool.h"
#include "tf/definitions.h"

#ifdef GS_WITH_CUDA
#include "cuda_device.h"
#include "xla/stream_executor/stream.h"
#endif

namespace gs::tf {
namespace {

using tensorflow::OpKernelContext;

void throw_if_error(const absl::Status& status) {
  if (!status.ok()) throw status;
}

DType to_dtype(tensorflow::DataType dtype) {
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

Tensor view_of(const tensorflow::Tensor& tensor) {
  return {tensor.data(), to_dtype(tensor.dtype()), to_shape(tensor.shape().dim_sizes())};
}

// TensorShape's constructor would abort on a size that overflows.
tensorflow::TensorShape to_tensor_shape(const Shape& shape) {
  tensorflow::TensorShape result;
  const absl::Span<const int64_t> dims(shape.begin(), shape.rank());
  if (!tensorflow::TensorShape::BuildTensorShape(dims, &result).ok() ||
      shape.size() > kMaxElements) {
    reject("a result of shape ", shape, " is too large");
  }
  return result;
}

class TensorFlowCall final : public Call {
 public:
  TensorFlowCall(OpKernelContext* context, Device& device, const Attributes& attributes)
      : Call(device, attributes), context_(context) {}

 private:
  bool is_read(int output) const override { return context_->output_required(output); }

  Tensor allocate(int output, const Shape& shape, bool in_place) override {
    const tensorflow::TensorShape dims = to_tensor_shape(shape);
    tensorflow::Tensor* tensor = nullptr;
    for (int input = 0; in_place && input < context_->num_inputs(); ++input) {
      if (context_->forward_input_to_output_with_shape(input, output, dims, &tensor))
        return view_of(*tensor);
    }
    throw_if_error(context_->allocate_output(output, dims, &tensor));
    return view_of(*tensor);
  }

  void share(int input, int output, const Shape& shape) override {
    tensorflow::Tensor alias;
    if (!alias.CopyFrom(context_->input(input), to_tensor_shape(shape))) {
      throw std::logic_error("an input was passed through to an output of another size");
    }
    context_->set_output(output, std::move(alias));
  }

  OpKernelContext* context_;
};

using DeviceFactory = std::unique_ptr<Device> (*)(OpKernelContext*);

std::unique_ptr<Device> host_device(OpKernelContext* context) {
  const auto* pool = context->device()->tensorflow_cpu_worker_threads();
  // TensorFlow's pools flush subnormals to zero, as Kernel::Compute does.
  const auto schedule = [pool](std::function<void()> work) {
    pool->workers->Schedule(std::move(work));
  };
  return cpu::current_backend().make_device({pool->num_threads, schedule});
}

#ifdef GS_WITH_CUDA
std::unique_ptr<Device> gpu_device(OpKernelContext* context) {
  void* stream = context->op_device_context()->stream()->platform_specific_handle().stream;
  return std::make_unique<cuda::CudaDevice>(stream, [context](int64_t bytes) {
    const auto buffer = std::make_shared<tensorflow::Tensor>();
    throw_if_error(
        context->allocate_temp(tensorflow::DT_UINT8, to_tensor_shape({bytes}), buffer.get()));
    return std::shared_ptr<void>(buffer, buffer->data());
  });
}
#endif

class Kernel final : public tensorflow::OpKernel {
 public:
  Kernel(tensorflow::OpKernelConstruction* context, const Op& op, DeviceFactory make_device)
      : OpKernel(context), op_(op), make_device_(make_device) {
    OP_REQUIRES_OK(context, read_attributes(op, context, attributes_));
  }

  // An expensive kernel is handed to another thread, which takes longer than a small job, and
  // competes with the helpers of a large one.
  bool IsExpensive() override { return false; }

  void Compute(OpKernelContext* context) override {
    const tsl::port::ScopedFlushDenormal flush;
    OP_REQUIRES_OK(context, guarded(op_, [&] {
                     const std::unique_ptr<Device> device = make_device_(context);
                     TensorFlowCall call(context, *device, attributes_);
                     call.inputs.reserve(context->num_inputs());
                     op_.naming_errors([&] {
                       for (int i = 0; i < context->num_inputs(); ++i)
                         call.inputs.push_back(view_of(context->input(i)));
                     });
                     op_.run(call);
                   }));
  }

 private:
  const Op& op_;
  const DeviceFactory make_device_;
  Attributes attributes_;
};

struct Factory final : tensorflow::kernel_factory::OpKernelFactory {
  Factory(const Op& op, DeviceFactory make_device) : op(op), make_device(make_device) {}

  tensorflow::OpKernel* Create(tensorflow::OpKernelConstruction* context) override {
    return new Kernel(context, op, make_device);
  }

  const Op& op;
  const DeviceFactory make_device;
};

bool register_kernels(const char* device_type, DeviceFactory make_device) {
  for (const Op& op : all_ops()) {
    tensorflow::KernelDefBuilder builder(type_name(op).c_str());
    builder.Device(device_type);
    for (const Port& input : op.inputs) {
      if (input.role == Role::kSize) builder.HostMemory(input.name.c_str());
    }
    tensorflow::kernel_factory::OpKernelRegistrar(builder.Build(), type_name(op),
                                                  std::make_unique<Factory>(op, make_device));
  }
  return true;
}

const bool cpu_registered = register_kernels(tensorflow::DEVICE_CPU, host_device);
#ifdef GS_WITH_CUDA
const bool gpu_registered = register_kernels(tensorflow::DEVICE_GPU, gpu_device);
#endif

}  // namespace
}  // namespace gs::tf
