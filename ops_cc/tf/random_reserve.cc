// GradsmithRandomReserve, which stands for the state of a stateful draw that a kernel has taken in.
//
// TensorFlow keeps a generator in each such op, for as long as the op lives. This op has the same
// seeds and the same life, and hands out the draws of a whole loop at once.
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/util/guarded_philox_random.h"
#include "tf/definitions.h"

namespace gs::tf {
namespace {

// What TensorFlow sets aside for each element of a draw.
constexpr int kBlocksForAnElement = 256;

REGISTER_OP(kRandomReserveTypeName)
    .Input("elements: int64")
    .Output("state: int64")
    .Attr("seed: int")
    .Attr("seed2: int")
    .SetIsStateful()
    .SetShapeFn([](tensorflow::shape_inference::InferenceContext* context) {
      context->set_output(0, context->Vector(kRandomStateLength));
      return absl::OkStatus();
    });

class RandomReserve final : public tensorflow::OpKernel {
 public:
  explicit RandomReserve(tensorflow::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, generator_.Init(context));
  }

  bool IsExpensive() override { return false; }

  void Compute(tensorflow::OpKernelContext* context) override {
    const tensorflow::Tensor& elements = context->input(0);
    OP_REQUIRES(context, elements.dims() == 0,
                absl::InvalidArgumentError("the number of random elements must be a scalar"));
    const uint64_t count = std::max<int64_t>(elements.scalar<int64_t>()(), 0);
    const auto reserved = generator_.ReserveSamples128(count * kBlocksForAnElement);
    const auto joined = [](uint64_t low, uint64_t high) { return high << 32 | low; };
    tensorflow::Tensor* result;
    OP_REQUIRES_OK(context, context->allocate_output(0, {kRandomStateLength}, &result));
    auto state = result->vec<int64_t>();
    state(0) = joined(reserved.counter()[0], reserved.counter()[1]);
    state(1) = joined(reserved.counter()[2], reserved.counter()[3]);
    state(2) = joined(reserved.key()[0], reserved.key()[1]);
  }

 private:
  tensorflow::GuardedPhiloxRandom generator_;
};

REGISTER_KERNEL_BUILDER(Name(kRandomReserveTypeName).Device(tensorflow::DEVICE_CPU), RandomReserve);
REGISTER_KERNEL_BUILDER(Name(kRandomReserveTypeName)
                            .Device(tensorflow::DEVICE_GPU)
                            .HostMemory("elements")
                            .HostMemory("state"),
                        RandomReserve);

}  // namespace
}  // namespace gs::tf
