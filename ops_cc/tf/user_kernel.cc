// GradsmithKernel and GradsmithLaunch, the ops behind every user's kernel and all its gradients.
#include "core/kernel.h"
#include "cpu/sigint.h"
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

#define GS_TYPES "list({bool, int32, int64, half, bfloat16, float, double})"

REGISTER_OP(kKernelTypeName)
    .Input("inputs: Tin")
    .Output("outputs: Tout")
    .Attr("Tin: " GS_TYPES " >= 0")
    .Attr("Tout: " GS_TYPES)
    .Attr("graph: string")
    .Attr("label: string = 'kernel'")
    // The outputs that an eager caller has no use for. A graph tells that by itself.
    .Attr("unread: list(int) = []")
    .SetShapeFn(infer_shapes);

REGISTER_OP(kLaunchTypeName)
    .Input("arguments: Targuments")
    .Input("sizes: int64")
    .Input("upstreams: Tupstreams")
    .Output("outputs: Tout")
    .Attr("Targuments: " GS_TYPES " >= 0")
    .Attr("Tupstreams: " GS_TYPES " >= 0")
    .Attr("Tout: " GS_TYPES)
    .Attr("graph: string")
    .Attr("label: string = 'kernel'")
    .SetShapeFn(infer_shapes);

template <Placer kPlace>
class Kernel final : public tensorflow::OpKernel {
 public:
  explicit Kernel(tensorflow::OpKernelConstruction* context)
      : OpKernel(context), sizes_input_(sizes_input_of(*this)) {
    std::string graph;
    OP_REQUIRES_OK(context, context->GetAttr("graph", &graph));
    OP_REQUIRES_OK(context, context->GetAttr("label", &label_));
    if (!sizes_input_) OP_REQUIRES_OK(context, context->GetAttr("unread", &unread_));
    kernel_.emplace(graph);
  }

  bool IsExpensive() override { return false; }  // As for the other ops.

  void Compute(OpKernelContext* context) override {
    const tsl::port::ScopedFlushDenormal flush;
    const cpu::Running running(label_);
    const auto trace = trace_of(*this, label_);
    const auto run = [&] {
      Tensors inputs = inputs_of(context);
      if (sizes_input_) inputs[*sizes_input_].is_on_host = true;
      ContextOutputs outputs(context, unread_);
      kPlace(context).run(*kernel_, inputs, context->num_outputs(), outputs);
    };
    OP_REQUIRES_OK(context, guarded(label_, [&] { naming_errors(label_, run); }));
  }

 private:
  const std::optional<int> sizes_input_;
  std::string label_;
  std::vector<int> unread_;
  std::optional<UserKernel> kernel_;
};

REGISTER_KERNEL_BUILDER(Name("GradsmithKernel").Device(tensorflow::DEVICE_CPU), Kernel<on_cpu>);
REGISTER_KERNEL_BUILDER(Name("GradsmithKernel").Device(tensorflow::DEVICE_GPU), Kernel<on_gpu>);
REGISTER_KERNEL_BUILDER(Name("GradsmithLaunch").Device(tensorflow::DEVICE_CPU), Kernel<on_cpu>);
REGISTER_KERNEL_BUILDER(Name("GradsmithLaunch").Device(tensorflow::DEVICE_GPU).HostMemory("sizes"),
                        Kernel<on_gpu>);

}  // namespace
}  // namespace gs::tf
