// Holds every op on the CUDA engines to the same op on the CPU, without TensorFlow.
// `make gpu-check` runs this on a GPU, and `make sanitize` in the emulator.
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>

#include "cases.h"
#include "cpu/backends.h"
#include "cuda_memory.h"
#include "math/half.h"

namespace gs::check {
namespace {

using Tensors = std::vector<Tensor>;

struct FloatType {
  DType dtype;
  const char* name;
  double tolerance;
};

constexpr FloatType kFloatTypes[] = {{DType::kFloat32, "float32", 2e-5},
                                     {DType::kFloat64, "float64", 1e-13},
                                     {DType::kFloat16, "float16", 2e-3},
                                     {DType::kBFloat16, "bfloat16", 2e-2}};

Device& host() {
  static const auto device = cpu::current_backend().make_device({});
  return *device;
}

Device& accelerator() {
  static cuda::CudaDevice device(stream(), allocate_on_device);
  return device;
}

Tensor empty(Device& device, DType dtype, const Shape& shape) {
  const auto memory = device.allocate(shape.size() * size_of(dtype));
  return {memory.get(), dtype, shape, memory};
}

Tensor moved_to(Device& device, const Tensor& tensor) {
  const Tensor moved = empty(device, tensor.dtype, tensor.shape);
  if (tensor.size() > 0) copy(moved.data, tensor.data, tensor.size() * size_of(tensor.dtype));
  return moved;
}

double element(const Tensor& tensor, int64_t i) {
  switch (tensor.dtype) {
    case DType::kBool:
      return static_cast<const uint8_t*>(tensor.data)[i];
    case DType::kFloat16:
      return math::Float16::widen(static_cast<const uint16_t*>(tensor.data)[i]);
    case DType::kBFloat16:
      return math::BFloat16::widen(static_cast<const uint16_t*>(tensor.data)[i]);
    case DType::kFloat32:
      return static_cast<const float*>(tensor.data)[i];
    default:
      return static_cast<const double*>(tensor.data)[i];
  }
}

template <class T, class Draw>
Tensor filled(DType dtype, const Shape& shape, Draw draw) {
  const Tensor tensor = empty(host(), dtype, shape);
  std::generate_n(static_cast<T*>(tensor.data), tensor.size(), draw);
  return tensor;
}

Tensor random_input(Role role, const Shape& shape, DType dtype, int64_t index_limit) {
  static std::mt19937 random(0);
  const auto index = [&] { return random() % index_limit; };
  // Mostly within every function's domain, and exact in every type.
  const auto number = [&] { return (static_cast<int>(random() % 150) - 25) / 128.0; };
  if (role == Role::kBool) return filled<uint8_t>(DType::kBool, shape, [] { return random() % 2; });
  if (role == Role::kSize) return filled<int64_t>(DType::kInt64, {}, [&] { return shape[0]; });
  if (role == Role::kIndex) {
    return dtype == DType::kFloat64 ? filled<int64_t>(DType::kInt64, shape, index)
                                    : filled<int32_t>(DType::kInt32, shape, index);
  }
  if (dtype == DType::kFloat64) return filled<double>(dtype, shape, number);
  const Tensor out = empty(host(), dtype, shape);
  assign(host(), filled<float>(DType::kFloat32, shape, number), out);
  return out;
}

Tensors random_inputs(const Case& one, DType dtype) {
  Tensors inputs;
  for (size_t i = 0; i < one.shapes.size(); ++i) {
    inputs.push_back(random_input(one.op->inputs[i].role, one.shapes[i], dtype, one.index_limit));
  }
  return inputs;
}

class PlainCall final : public Call {
 public:
  PlainCall(const Case& one, Device& device, const Tensors& given, DType dtype)
      : Call(device, one.attributes), outputs(one.op->outputs.size()), op_(*one.op), dtype_(dtype) {
    for (size_t i = 0; i < given.size(); ++i) {
      inputs.push_back(op_.inputs[i].role == Role::kSize ? given[i] : moved_to(device, given[i]));
    }
  }

  Tensors outputs;

 private:
  Tensor allocate(int output, const Shape& shape, bool) override {
    const DType dtype = op_.outputs[output].role == Role::kBool ? DType::kBool : dtype_;
    return outputs[output] = empty(device, dtype, shape);
  }

  const Op& op_;
  const DType dtype_;
};

// Nothing, if the op refuses its inputs.
std::optional<Tensors> run(const Case& one, Device& device, const Tensors& inputs, DType dtype) {
  PlainCall call(one, device, inputs, dtype);
  try {
    one.op->run(call);
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
  for (Tensor& output : call.outputs) output = moved_to(host(), output);
  return call.outputs;
}

bool is_close(const Tensor& found, const Tensor& expected, double tolerance) {
  if (found.shape != expected.shape) return false;
  double scale = 1;
  for (int64_t i = 0; i < expected.size(); ++i) {
    if (std::isfinite(element(expected, i)))
      scale = std::max(scale, std::abs(element(expected, i)));
  }
  for (int64_t i = 0; i < expected.size(); ++i) {
    const double a = element(found, i), b = element(expected, i);
    if (!(a == b || (a != a && b != b) || std::abs(a - b) <= tolerance * scale)) return false;
  }
  return true;
}

std::string describe(const Case& one, const FloatType& type) {
  std::ostringstream text;
  text << one.op->name << ' ' << type.name;
  for (const Shape& shape : one.shapes) text << ' ' << shape;
  for (const auto& [name, value] : one.attributes) {
    if (value == one.op->defaults.at(name)) continue;
    text << ' ' << name;
    if (const auto* word = std::get_if<std::string>(&value)) text << '=' << *word;
    if (const auto* number = std::get_if<int64_t>(&value)) text << '=' << *number;
    if (const auto* list = std::get_if<Integers>(&value); list && !list->empty()) {
      text << '=' << list->front();
    }
  }
  return text.str();
}

void print_time(const Case& one, const Tensors& inputs, const FloatType& type) {
  constexpr int kRepeats = 20;
  PlainCall call(one, accelerator(), inputs, type.dtype);
  one.op->run(call);
  wait_for_device();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kRepeats; ++i) one.op->run(call);
  wait_for_device();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  std::printf("%9.1f us  %s\n", time.count() / kRepeats, describe(one, type).c_str());
}

struct Checker {
  int calls = 0, failures = 0;

  // The CPU's outputs. The devices must agree on those, or both refuse.
  std::optional<Tensors> compare(const Case& one, const Tensors& inputs, const FloatType& type) {
    const auto expected = run(one, host(), inputs, type.dtype);
    const auto found = run(one, accelerator(), inputs, type.dtype);
    bool agree = expected.has_value() == found.has_value();
    for (size_t i = 0; agree && expected && i < expected->size(); ++i) {
      agree = is_close((*found)[i], (*expected)[i], type.tolerance);
    }
    ++calls;
    if (!agree) fail(one, type, "the devices disagree");
    return expected;
  }

  // A good call, and then the call of its gradient op.
  void check(Case one, const FloatType& type, bool timed) {
    Tensors inputs = random_inputs(one, type.dtype);
    const auto outputs = compare(one, inputs, type);
    if (!outputs) return fail(one, type, "refused");
    if (timed) print_time(one, inputs, type);

    const auto is_gradient = [&](const Op& op) { return op.name == one.op->name + "Grad"; };
    const auto gradient = std::find_if(all_ops().begin(), all_ops().end(), is_gradient);
    if (gradient == all_ops().end()) return;
    one.op = &*gradient;
    one.attributes["skip"] = Integers{};
    inputs.insert(inputs.begin(),
                  random_input(Role::kFloat, outputs->front().shape, type.dtype, 1));
    inputs.insert(inputs.end(), outputs->begin(), outputs->end());
    inputs.resize(gradient->inputs.size());
    if (!compare(one, inputs, type)) return fail(one, type, "refused");
    if (timed) print_time(one, inputs, type);
  }

  void fail(const Case& one, const FloatType& type, const char* why) {
    ++failures;
    std::printf("FAILED %s: %s\n", describe(one, type).c_str(), why);
  }
};

int check_everything() {
  const std::string name = device_name();
  Checker checker;
  for (const FloatType& type : kFloatTypes) {
    for (const Case& one : cases(67, 45)) checker.check(one, type, false);
    for (const Case& one : random_cases(25)) {
      checker.compare(one, random_inputs(one, type.dtype), type);
    }
  }
  // Long enough for several segments and passes, along either axis.
  for (const Case& one : cases(3, 4200)) {
    if (one.op->name != "Matmul") checker.check(one, kFloatTypes[0], false);
  }
#ifdef GS_ON_GPU
  for (const FloatType& type : {kFloatTypes[0], kFloatTypes[1]}) {
    for (const Case& one : cases(1024, 1024)) checker.check(one, type, true);
  }
#endif
  std::printf("%d calls on %s, %d failed\n", checker.calls, name.c_str(), checker.failures);
  return checker.failures > 0;
}

}  // namespace
}  // namespace gs::check

int main() {
  try {
    return gs::check::check_everything();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "The check could not run: %s\n", error.what());
    return 2;
  }
}
