// Holds every op on the CUDA engines to the same op on the CPU, without TensorFlow.
// `make gpu-check` runs this on a GPU, and `make sanitize` in the emulator.
#include "cases.h"
#include "programs.h"
#include "tensors.h"

namespace gs::check {
namespace {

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
    return outputs[output] = gs::allocate(device, dtype, shape);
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
  PlainCall call(one, accelerator(), inputs, type.dtype);
  check::print_time(describe(one, type), [&] { one.op->run(call); });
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

int check_everything(const std::string& sources, const std::string& compiled) {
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
  for (const bool passed : check_programs(sources, compiled)) {
    ++checker.calls;
    checker.failures += !passed;
  }
  std::printf("%d calls on %s, %d failed\n", checker.calls, name.c_str(), checker.failures);
  return checker.failures > 0;
}

}  // namespace
}  // namespace gs::check

int main(int count, char** arguments) {
  if (count != 3) {
    std::fprintf(stderr, "Give the folders of the kernels' sources, and of their compiled code.\n");
    return 2;
  }
  try {
    return gs::check::check_everything(arguments[1], arguments[2]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "The check could not run: %s\n", error.what());
    return 2;
  }
}
