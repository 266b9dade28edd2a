// Runs the custom calls of lowering.cc on XLA's buffers, threads and stream.
#include "core/kernel.h"
#include "tf/context.h"
#include "xla/custom_call.h"
#include "xla/ffi/api/ffi.h"

// Its header is XLA's own, and clashes with the public one.
namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();
}

namespace gs::xla {
namespace {

namespace ffi = ::xla::ffi;
using Tensors = std::vector<Tensor>;

DType to_dtype(ffi::DataType dtype) {
  switch (dtype) {
    case ffi::PRED:
      return DType::kBool;
    case ffi::S32:
      return DType::kInt32;
    case ffi::S64:
      return DType::kInt64;
    case ffi::F16:
      return DType::kFloat16;
    case ffi::BF16:
      return DType::kBFloat16;
    case ffi::F32:
      return DType::kFloat32;
    case ffi::F64:
      return DType::kFloat64;
    default:
      reject("a buffer has a type that no op takes");
  }
}

Tensor view_of(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), to_dtype(buffer.element_type()), Shape::of(buffer.dimensions())};
}

Tensor view_of(ffi::Result<ffi::AnyBuffer> result) { return view_of(*result); }

template <class Buffers>
Tensors views_of(const Buffers& buffers) {
  Tensors tensors;
  for (size_t i = 0; i < buffers.size(); ++i) {
    tensors.push_back(view_of(*buffers.template get<ffi::AnyBuffer>(i)));
  }
  return tensors;
}

// XLA has allocated the results already.
const Tensor& result_of(const Tensors& results, size_t output, const Shape& shape) {
  if (output >= results.size() || results[output].shape != shape) {
    reject("the custom call has no result of shape ", shape);
  }
  return results[output];
}

template <class T>
T attribute(const ffi::Dictionary& attributes, std::string_view name) {
  if constexpr (std::is_same_v<T, std::string>) {
    return T(attribute<std::string_view>(attributes, name));
  } else if constexpr (std::is_same_v<T, Integers>) {
    const auto values = attribute<ffi::Span<const int64_t>>(attributes, name);
    return T(values.begin(), values.end());
  } else {
    const auto value = attributes.get<T>(name);
    if (!value.has_value()) reject("the custom call lacks the attribute ", name);
    return *value;
  }
}

class BufferCall final : public Call {
 public:
  BufferCall(Device& device, const Attributes& attributes, const Tensors& results)
      : Call(device, attributes), results_(results) {}

 private:
  Tensor allocate(int output, const Shape& shape, bool) override {
    return result_of(results_, output, shape);
  }

  const Tensors& results_;
};

void run_op(Device& device, const ffi::Dictionary& given, const Tensors& operands,
            const Tensors& results) {
  const Op& op = find_op(attribute<std::string_view>(given, kOpAttribute));
  Attributes attributes = op.defaults;
  for (auto& entry : attributes) {
    const auto read = [&](auto& value) {
      value = attribute<std::decay_t<decltype(value)>>(given, entry.first);
    };
    std::visit(read, entry.second);
  }
  BufferCall call(device, attributes, results);
  size_t next = 0;
  int64_t size;
  for (const Port& port : op.inputs) {
    if (port.role != Role::kSize) {
      call.inputs.push_back(operands.at(next++));
      continue;
    }
    size = attribute<int64_t>(given, port.name);
    call.inputs.push_back({&size, DType::kInt64, {}});
  }
  op.run(call);
}

void run_kernel(Device& device, const ffi::Dictionary& given, const Tensors& operands,
                const Tensors& results) {
  naming_errors(attribute<std::string>(given, "label"), [&] {
    const UserKernel kernel(attribute<std::string>(given, "graph"));
    const auto result = [&](int output, const Shape& shape, int) {
      return result_of(results, output, shape);
    };
    const std::vector<bool> wanted(results.size(), true);
    kernel.executable_for(device, operands, wanted).run(device, operands, result);
  });
}

using Runner = void (*)(Device&, const ffi::Dictionary&, const Tensors&, const Tensors&);

template <Runner kRun, class MakeDevice>
ffi::Error handle(const MakeDevice& make_device, const ffi::RemainingArgs& operands,
                  const ffi::RemainingRets& results, const ffi::Dictionary& attributes) {
  const tsl::port::ScopedFlushDenormal flush;
  const absl::Status status = tf::guarded("Gradsmith", [&] {
    kRun(*make_device(), attributes, views_of(operands), views_of(results));
  });
  return {static_cast<ffi::ErrorCode>(status.code()), std::string(status.message())};
}

template <Runner kRun>
ffi::Error on_host(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  // XLA's pool is TensorFlow's, whose threads flush subnormals as ours must.
  const auto schedule = [&](std::function<void()> work) { pool.Schedule(std::move(work)); };
  const auto make_device = [&] {
    return cpu::current_backend().make_device({static_cast<int>(pool.num_threads()), schedule});
  };
  return handle<kRun>(make_device, operands, results, attributes);
}

#define GS_XLA_HANDLER(symbol, target, platform, function, contexts)                         \
  XLA_FFI_DEFINE_HANDLER(symbol, function,                                                   \
                         ffi::Ffi::Bind() contexts.RemainingArgs().RemainingRets().Attrs()); \
  XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), target, platform, symbol)

GS_XLA_HANDLER(kHostOp, kOpTarget, "Host", on_host<run_op>, .Ctx<ffi::ThreadPool>());
GS_XLA_HANDLER(kHostKernel, kKernelTarget, "Host", on_host<run_kernel>, .Ctx<ffi::ThreadPool>());

#ifdef GS_WITH_CUDA
template <Runner kRun>
ffi::Error on_gpu(void* stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, ffi::Dictionary attributes) {
  // XLA frees it all after the call, in the order of the stream.
  const auto allocate = [&](int64_t bytes) {
    const std::optional<void*> memory = scratch.Allocate(std::max<int64_t>(bytes, 1), 16);
    if (!memory) throw std::bad_alloc();
    return std::shared_ptr<void>(*memory, [](void*) {});
  };
  const auto make_device = [&] { return std::make_unique<cuda::CudaDevice>(stream, allocate); };
  return handle<kRun>(make_device, operands, results, attributes);
}

#define GS_GPU_CONTEXTS .Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::ScratchAllocator>()
GS_XLA_HANDLER(kGpuOp, kOpTarget, "CUDA", on_gpu<run_op>, GS_GPU_CONTEXTS);
GS_XLA_HANDLER(kGpuKernel, kKernelTarget, "CUDA", on_gpu<run_kernel>, GS_GPU_CONTEXTS);
#endif

}  // namespace
}  // namespace gs::xla
