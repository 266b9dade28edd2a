// The one OpKernel behind every op, on both devices.
#include "tf/context.h"

namespace gs::tf {
namespace {

class Kernel final : public tensorflow::OpKernel {
 public:
  Kernel(tensorflow::OpKernelConstruction* context, const Op& op, Placer place)
      : OpKernel(context), op_(op), place_(place) {
    OP_REQUIRES_OK(context, read_attributes(op, context, attributes_));
  }

  // An expensive kernel is handed to another thread, which takes longer than a small job, and
  // competes with the helpers of a large one.
  bool IsExpensive() override { return false; }

  void Compute(OpKernelContext* context) override {
    const tsl::port::ScopedFlushDenormal flush;
    const auto trace = trace_of(*this, op_.name);
    const auto run = [&] {
      Tensors inputs = naming_errors(op_.name, [&] { return inputs_of(context); });
      for (size_t i = 0; i < inputs.size(); ++i) {
        inputs[i].is_on_host = op_.input_role(i) == Role::kSize;
      }
      ContextOutputs outputs(context);
      place_(context).run(op_, attributes_, std::move(inputs), outputs);
    };
    OP_REQUIRES_OK(context, guarded(op_.name, run));
  }

 private:
  const Op& op_;
  const Placer place_;
  Attributes attributes_;
};

bool register_kernels(const char* device_type, Placer place) {
  for (const Op& op : all_ops()) {
    tensorflow::KernelDefBuilder builder(type_name(op).c_str());
    builder.Device(device_type);
    for (const Port& input : op.inputs) {
      if (input.role == Role::kSize) builder.HostMemory(input.name.c_str());
    }
    register_kernel(builder,
                    [&op, place](auto* context) { return new Kernel(context, op, place); });
  }
  return true;
}

const bool cpu_registered = register_kernels(tensorflow::DEVICE_CPU, on_cpu);
const bool gpu_registered = register_kernels(tensorflow::DEVICE_GPU, on_gpu);

}  // namespace
}  // namespace gs::tf
