// TensorFlow's tensors and devices, as the core sees them.
#pragma once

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

using DeviceFactory = std::unique_ptr<Device> (*)(OpKernelContext*);

inline std::unique_ptr<Device> host_device(OpKernelContext* context) {
  const auto* pool = context->device()->tensorflow_cpu_worker_threads();
  // TensorFlow's pools flush subnormals to zero, as our kernels do.
  const auto schedule = [pool](std::function<void()> work) {
    pool->workers->Schedule(std::move(work));
  };
  return cpu::current_backend().make_device({pool->num_threads, schedule});
}

#ifdef GS_WITH_CUDA
inline std::unique_ptr<Device> gpu_device(OpKernelContext* context) {
  void* stream = context->op_device_context()->stream()->platform_specific_handle().stream;
  return std::make_unique<cuda::CudaDevice>(stream, [context](int64_t bytes) {
    const auto buffer = std::make_shared<tensorflow::Tensor>();
    throw_if_error(
        context->allocate_temp(tensorflow::DT_UINT8, to_tensor_shape({bytes}), buffer.get()));
    return std::shared_ptr<void>(buffer, buffer->data());
  });
}
#endif

}  // namespace gs::tf
