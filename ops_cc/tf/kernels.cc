// The one OpKernel behind every op, on both devices.
#include "tf/context.h"

namespace gs::tf {
namespace {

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
    OP_REQUIRES_OK(context, guarded(op_.name, [&] {
                     const std::unique_ptr<Device> device = make_device_(context);
                     TensorFlowCall call(context, *device, attributes_);
                     call.inputs.reserve(context->num_inputs());
                     naming_errors(op_.name, [&] {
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

bool register_kernels(const char* device_type, DeviceFactory make_device) {
  for (const Op& op : all_ops()) {
    tensorflow::KernelDefBuilder builder(type_name(op).c_str());
    builder.Device(device_type);
    for (const Port& input : op.inputs) {
      if (input.role == Role::kSize) builder.HostMemory(input.name.c_str());
    }
    register_kernel(builder, [&op, make_device](auto* context) {
      return new Kernel(context, op, make_device);
    });
  }
  return true;
}

const bool cpu_registered = register_kernels(tensorflow::DEVICE_CPU, host_device);
#ifdef GS_WITH_CUDA
const bool gpu_registered = register_kernels(tensorflow::DEVICE_GPU, gpu_device);
#endif

}  // namespace
}  // namespace gs::tf
