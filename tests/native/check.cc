// Holds every op on the CUDA engines to the same op on the CPU, without TensorFlow.
// `make sanitize` runs this in the emulator, under AddressSanitizer and UBSan.
#include "cases.h"
#include "programs.h"
#include "tensors.h"

namespace gs::check {
namespace {

Tensors random_inputs(const Case& one, DType dtype) {
  Tensors inputs;
  for (size_t i = 0; i < one.shapes.size(); ++i) {
    inputs.push_back(random_input(one.op->input_role(i), one.shapes[i], dtype, one.index_limit));
  }
  return inputs;
}

// Nothing, if the op refuses its inputs.
std::optional<Tensors> run(const Case& one, Device& device, const Tensors& inputs, DType dtype) {
  std::vector<DType> dtypes;
  for (const Port& port : one.op->outputs)
    dtypes.push_back(port.role == Role::kBool ? DType::kBool : dtype);
  // A gradient's list is as long as that of its inputs.
  if (one.op->outputs.back().is_list) dtypes.resize(inputs.size() - 3, dtype);
  FreshOutputs outputs(dtypes);
  try {
    one.op->run(device, one.attributes, inputs, outputs);
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
  return outputs.tensors;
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
  void check(Case one, const FloatType& type) {
    Tensors inputs = random_inputs(one, type.dtype);
    const auto outputs = compare(one, inputs, type);
    if (!outputs) return fail(one, type, "refused");

    const auto is_gradient = [&](const Op& op) { return op.name == one.op->name + "Grad"; };
    const auto gradient = std::find_if(all_ops().begin(), all_ops().end(), is_gradient);
    if (gradient == all_ops().end()) return;
    const size_t count = gradient->inputs.size() + inputs.size() - one.op->inputs.size();
    one.op = &*gradient;
    one.attributes["skip"] = Integers{};
    inputs.insert(inputs.begin(),
                  random_input(Role::kFloat, outputs->front().shape, type.dtype, 1));
    inputs.insert(inputs.end(), outputs->begin(), outputs->end());
    inputs.resize(count);
    if (!compare(one, inputs, type)) fail(one, type, "refused");
  }

  void fail(const Case& one, const FloatType& type, const char* why) {
    ++failures;
    std::printf("FAILED %s: %s\n", describe(one, type).c_str(), why);
  }
};

int check_everything(const std::string& sources, const std::string& compiled) {
  Checker checker;
  for (const FloatType& type : kFloatTypes) {
    for (const Case& one : cases(67, 45)) checker.check(one, type);
    for (const Case& one : random_cases(25)) {
      checker.compare(one, random_inputs(one, type.dtype), type);
    }
  }
  // Long enough for several segments and passes, along either axis.
  for (const Case& one : cases(3, 4200)) {
    if (one.op->name != "Matmul") checker.check(one, kFloatTypes[0]);
  }
  for (const bool passed : check_programs(sources, compiled)) {
    ++checker.calls;
    checker.failures += !passed;
  }
  std::printf("%d calls, %d failed\n", checker.calls, checker.failures);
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
