// Runs the custom calls of lowering.cc on XLA's buffers, threads and stream.
#include <thread>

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

// XLA has allocated them already.
class Results final : public Outputs {
 public:
  explicit Results(Tensors tensors) : tensors_(std::move(tensors)) {}

  int count() const { return tensors_.size(); }

  Tensor allocate(int output, const Shape& shape, int) override {
    if (output >= count() || tensors_[output].shape != shape) {
      reject("the custom call has no result of shape ", shape);
    }
    return tensors_[output];
  }

 private:
  const Tensors tensors_;
};

Tensor on_host(int64_t* values, const Shape& shape) {
  return {values, DType::kInt64, shape, nullptr, /*is_on_host=*/true};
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

void run_op(Placement placement, const ffi::Dictionary& given, Tensors operands, Results results) {
  const Op& op = find_op(attribute<std::string_view>(given, kOpAttribute));
  Attributes attributes = op.defaults;
  for (auto& entry : attributes) {
    const auto read = [&](auto& value) {
      value = attribute<std::decay_t<decltype(value)>>(given, entry.first);
    };
    std::visit(read, entry.second);
  }
  int64_t size;
  for (size_t i = 0; i < op.inputs.size() && i <= operands.size(); ++i) {
    if (op.inputs[i].role != Role::kSize) continue;
    size = attribute<int64_t>(given, op.inputs[i].name);
    operands.insert(operands.begin() + i, on_host(&size, {}));
  }
  if (!op.takes(operands.size())) reject("the custom call lacks an operand");
  placement.run(op, attributes, std::move(operands), results);
}

void run_kernel(Placement placement, const ffi::Dictionary& given, Tensors operands,
                Results results) {
  naming_errors(attribute<std::string>(given, "label"), [&] {
    Integers sizes;
    if (given.contains(kSizesAttribute)) {
      sizes = attribute<Integers>(given, kSizesAttribute);
      operands.at(attribute<int64_t>(given, kSizesOperandAttribute)) =
          on_host(sizes.data(), {static_cast<int64_t>(sizes.size())});
    }
    const UserKernel kernel(attribute<std::string>(given, "graph"));
    placement.run(kernel, operands, results.count(), results);
  });
}

using Runner = void (*)(Placement, const ffi::Dictionary&, Tensors, Results);

template <Runner kRun, class Place>
ffi::Error handle(const Place& place, const ffi::RemainingArgs& operands,
                  const ffi::RemainingRets& results, const ffi::Dictionary& attributes) {
  const tsl::port::ScopedFlushDenormal flush;
  const absl::Status status = tf::guarded("Gradsmith", [&] {
    kRun(place(), attributes, views_of(operands), Results(views_of(results)));
  });
  return {static_cast<ffi::ErrorCode>(status.code()), std::string(status.message())};
}

template <Runner kRun>
ffi::Error on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  // XLA's pool is TensorFlow's, whose threads flush subnormals as ours must.
  const auto schedule = [&](std::function<void()> work) { pool.Schedule(std::move(work)); };
  const auto place = [&] {
    return cpu::current_backend().place(
        tf::host_with({static_cast<int>(pool.num_threads()), schedule}));
  };
  return handle<kRun>(place, operands, results, attributes);
}

#define GS_XLA_HANDLER(symbol, target, platform, function, contexts)                         \
  XLA_FFI_DEFINE_HANDLER(symbol, function,                                                   \
                         ffi::Ffi::Bind() contexts.RemainingArgs().RemainingRets().Attrs()); \
  XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), target, platform, symbol)

GS_XLA_HANDLER(kHostOp, kOpTarget, "Host", on_cpu<run_op>, .Ctx<ffi::ThreadPool>());
GS_XLA_HANDLER(kHostKernel, kKernelTarget, "Host", on_cpu<run_kernel>, .Ctx<ffi::ThreadPool>());

template <Runner kRun>
ffi::Error on_gpu(void* stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, ffi::Dictionary attributes) {
  // XLA frees it all after the call, in the order of the stream.
  const auto allocate = [&](int64_t bytes) {
    const std::optional<void*> memory = scratch.Allocate(std::max<int64_t>(bytes, 1), 16);
    if (!memory) throw std::bad_alloc();
    return std::shared_ptr<void>(*memory, [](void*) {});
  };
  const auto place = [&] {
    static const int cores = std::max(1u, std::thread::hardware_concurrency());
    return cuda::place(tf::host_with(cpu::Threads::spawned(cores)), stream, allocate);
  };
  return handle<kRun>(place, operands, results, attributes);
}

#define GS_GPU_CONTEXTS .Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::ScratchAllocator>()
GS_XLA_HANDLER(kGpuOp, kOpTarget, "CUDA", on_gpu<run_op>, GS_GPU_CONTEXTS);
GS_XLA_HANDLER(kGpuKernel, kKernelTarget, "CUDA", on_gpu<run_kernel>, GS_GPU_CONTEXTS);

}  // namespace
}  // namespace gs::xla
