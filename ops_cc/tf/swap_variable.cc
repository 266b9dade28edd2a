// GradsmithSwapVariable, which stands for an `assign_add` whose sum a kernel has already computed.
//
// If the variable still has the memory of `before`, it takes that of `after`, and no element moves.
// Otherwise another thread may have changed it meanwhile, and it is given the difference.
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace gs::tf {
namespace {

REGISTER_OP("GradsmithSwapVariable")
    .Input("resource: resource")
    .Input("before: T")
    .Input("after: T")
    .Attr("T: {float, double}")
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

template <class T>
class SwapVariable final : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  bool IsExpensive() override { return false; }

  void Compute(tensorflow::OpKernelContext* context) override {
    const tensorflow::Tensor &before = context->input(1), &after = context->input(2);
    OP_REQUIRES(context, context->input(0).NumElements() == 1,
                absl::InvalidArgumentError("a variable must be given by one handle"));
    tensorflow::core::RefCountPtr<tensorflow::Var> variable;
    const auto& handle = context->input(0).flat<tensorflow::ResourceHandle>()(0);
    OP_REQUIRES_OK(context, tensorflow::LookupResource(context, handle, &variable));
    const tensorflow::mutex_lock lock(*variable->mu());
    tensorflow::Tensor& held = *variable->tensor();
    const bool fits =
        held.dtype() == after.dtype() && held.IsSameSize(before) && held.IsSameSize(after);
    OP_REQUIRES(
        context, variable->is_initialized && fits,
        absl::InvalidArgumentError("an update must have the type and shape of its variable"));
    // After a sparse access, a variable shares its memory with no tensor.
    if (held.data() == before.data() && !variable->copy_on_read_mode) {
      held = after;
      return;
    }
    tensorflow::Tensor merged;
    OP_REQUIRES_OK(context, context->allocate_temp(held.dtype(), held.shape(), &merged));
    const T *now = held.flat<T>().data(), *from = before.flat<T>().data(),
            *to = after.flat<T>().data();
    T* const out = merged.flat<T>().data();
    for (int64_t i = 0, size = held.NumElements(); i < size; ++i)
      out[i] = now[i] == from[i] ? to[i] : now[i] + (to[i] - from[i]);
    held = merged;
  }
};

#define GS_REGISTER(T)                                                                     \
  REGISTER_KERNEL_BUILDER(                                                                 \
      Name("GradsmithSwapVariable").Device(tensorflow::DEVICE_CPU).TypeConstraint<T>("T"), \
      SwapVariable<T>)
GS_REGISTER(float);
GS_REGISTER(double);

}  // namespace
}  // namespace gs::tf
