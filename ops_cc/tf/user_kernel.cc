// GradsmithKernel, the one op behind every user's kernel and all its gradients.
#include "core/kernel.h"
#include "tensorflow/core/framework/op.h"
#include "tf/context.h"

namespace gs::tf {
namespace {

// With neither a compiler nor a plan the shapes stay unknown, and it is for a run to say why.
absl::Status infer_shapes(InferenceContext* context) {
  std::string graph, label;
  TF_RETURN_IF_ERROR(context->GetAttr("graph", &graph));
  TF_RETURN_IF_ERROR(context->GetAttr("label", &label));
  for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->UnknownShape());
  const absl::Status status = guarded(label, [&] {
    naming_errors(label, [&] {
      OpenShapes inputs;
      for (int i = 0; i < context->num_inputs(); ++i) inputs.push_back(input_shape(context, i));
      const OpenShapes shapes = UserKernel::output_shapes(graph, inputs, context->num_outputs());
      for (size_t i = 0; i < shapes.size(); ++i) {
        if (shapes[i]) set_output_shape(context, i, *shapes[i]);
      }
    });
  });
  return absl::IsFailedPrecondition(status) ? absl::OkStatus() : status;
}

REGISTER_OP(kKernelTypeName)
    .Input("inputs: Tin")
    .Output("outputs: Tout")
    .Attr("Tin: list({bool, int32, int64, half, bfloat16, float, double}) >= 0")
    .Attr("Tout: list({bool, int32, int64, half, bfloat16, float, double})")
    .Attr("graph: string")
    .Attr("label: string = 'kernel'")
    .SetShapeFn(infer_shapes);

template <DeviceFactory kMakeDevice>
class Kernel final : public tensorflow::OpKernel {
 public:
  explicit Kernel(tensorflow::OpKernelConstruction* context) : OpKernel(context) {
    std::string graph;
    OP_REQUIRES_OK(context, context->GetAttr("graph", &graph));
    OP_REQUIRES_OK(context, context->GetAttr("label", &label_));
    kernel_.emplace(graph);
  }

  bool IsExpensive() override { return false; }  // As for the other ops.

  void Compute(OpKernelContext* context) override {
    const auto run = [&] {
      std::vector<Tensor> inputs;
      for (int i = 0; i < context->num_inputs(); ++i) inputs.push_back(view_of(context->input(i)));
      std::vector<bool> wanted;
      for (int i = 0; i < context->num_outputs(); ++i)
        wanted.push_back(context->output_required(i));
      const auto device = kMakeDevice(context);
      const Executable& executable = kernel_->executable_for(*device, inputs, wanted);
      const tsl::port::ScopedFlushDenormal flush;
      executable.run(*device, inputs, [&](int output, const Shape& shape, int reusable) {
        tensorflow::Tensor* tensor;
        throw_if_error(context->forward_input_or_allocate_output({&reusable, reusable >= 0}, output,
                                                                 to_tensor_shape(shape), &tensor));
        return view_of(*tensor);
      });
    };
    OP_REQUIRES_OK(context, guarded(label_, [&] { naming_errors(label_, run); }));
  }

 private:
  std::string label_;
  std::optional<UserKernel> kernel_;
};

REGISTER_KERNEL_BUILDER(Name("GradsmithKernel").Device(tensorflow::DEVICE_CPU),
                        Kernel<host_device>);
#ifdef GS_WITH_CUDA
REGISTER_KERNEL_BUILDER(Name("GradsmithKernel").Device(tensorflow::DEVICE_GPU), Kernel<gpu_device>);
#endif

}  // namespace
}  // namespace gs::tf
