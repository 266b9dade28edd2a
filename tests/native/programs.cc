#include "programs.h"

#include <filesystem>
#include <fstream>

#include "core/executable.h"
#include "tensors.h"

namespace gs::check {
namespace {

namespace fs = std::filesystem;

// What follows "// key: " on the lines of a source.
std::string note(const fs::path& source, const std::string& key) {
  std::ifstream file(source);
  const std::string prefix = "// " + key + ": ";
  std::string text;
  for (std::string line; std::getline(file, line);) {
    if (line.rfind(prefix, 0) == 0) text += line.substr(prefix.size()) + "\n";
  }
  if (text.empty()) throw std::runtime_error(source.string() + " has no " + key);
  return text;
}

Tensors random_inputs(const std::string& description) {
  std::istringstream numbers(description);
  Tensors inputs;
  for (int number, rank; numbers >> number >> rank;) {
    Shape shape;
    for (int64_t length; shape.rank() < rank && numbers >> length;) shape.push_back(length);
    const auto dtype = static_cast<DType>(number);
    inputs.push_back(
        random_input(dtype == DType::kInt32 ? Role::kIndex : Role::kFloat, shape, dtype, 20));
  }
  return inputs;
}

Tensors run(const fs::path& source, const fs::path& compiled, Device& device,
            const Tensors& inputs) {
  const auto executable = Executable::from_plan(note(source, "plan"));
  executable->load(device, compiled / (source.filename() += ".bin"));
  std::vector<DType> dtypes;
  for (const auto& output : executable->outputs()) dtypes.push_back(output.dtype);
  FreshOutputs outputs(dtypes);
  executable->run(device, inputs, outputs);
  return outputs.tensors;
}

}  // namespace

std::vector<bool> check_programs(const std::string& sources, const std::string& compiled) {
  std::vector<bool> passed;
  for (const auto& entry : fs::directory_iterator(sources)) {
    const fs::path& cuda = entry.path();
    if (cuda.extension() != ".cu") continue;
    for (const std::string size : {"small", "long"}) {
      const Tensors inputs = random_inputs(note(cuda, size));
      const Tensors expected =
          run(fs::path(cuda).replace_extension(".cc"), compiled, host(), inputs);
      const Tensors found = run(cuda, compiled, accelerator(), inputs);
      const double tolerance = kFloatTypes[inputs[0].dtype == DType::kFloat64].tolerance;
      const auto agree = [&](const Tensor& a, const Tensor& b) {
        return is_close(a, b, tolerance);
      };
      passed.push_back(
          std::equal(found.begin(), found.end(), expected.begin(), expected.end(), agree));
      if (!passed.back()) std::printf("FAILED kernel %s, %s\n", cuda.stem().c_str(), size.c_str());
    }
  }
  if (passed.empty()) throw std::runtime_error("there are no kernels in " + sources);
  return passed;
}

}  // namespace gs::check
