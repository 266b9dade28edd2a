// gradsmith._native: facts about the build and the CPU, and the engines on NumPy's buffers.
// It does not link TensorFlow, so it loads beside any version of it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <thread>

#include "core/op.h"
#include "cpu/backends.h"

namespace py = pybind11;

namespace gs {
namespace {

DType to_dtype(const py::dtype& dtype) {
  static const std::map<std::string, DType> kByName{
      {"bool", DType::kBool},       {"int32", DType::kInt32},       {"int64", DType::kInt64},
      {"float16", DType::kFloat16}, {"bfloat16", DType::kBFloat16}, {"float32", DType::kFloat32},
      {"float64", DType::kFloat64}};
  const std::string name = py::str(dtype);
  const auto found = kByName.find(name);
  if (found == kByName.end()) reject("arrays of type ", name, " are not supported");
  return found->second;
}

Tensor view_of(const py::array& array) {
  if (!(array.flags() & py::array::c_style)) reject("arrays must be C-contiguous");
  Tensor tensor{const_cast<void*>(array.data()), to_dtype(array.dtype()), {}};
  for (int axis = 0; axis < array.ndim(); ++axis) tensor.shape.push_back(array.shape(axis));
  return tensor;
}

class ArrayCall final : public Call {
 public:
  ArrayCall(const Op& op, Device& device, const Attributes& attributes,
            const std::vector<py::array>& arrays)
      : Call(device, attributes), outputs(op.outputs.size()), op_(op) {
    if (arrays.size() != op.inputs.size()) reject(op.name, " takes ", op.inputs.size(), " inputs");
    for (size_t i = 0; i < arrays.size(); ++i) {
      inputs.push_back(view_of(arrays[i]));
      if (!accepts(op.inputs[i].role, arrays[i].dtype())) {
        reject(op.name, ": ", op.inputs[i].name, " has the wrong type");
      }
    }
  }

  std::vector<py::array> outputs;

 private:
  bool accepts(Role role, const py::dtype& dtype) {
    const DType type = to_dtype(dtype);
    if (role == Role::kBool) return type == DType::kBool;
    if (role != Role::kFloat)
      return type == DType::kInt64 || (type == DType::kInt32 && role == Role::kIndex);
    if (!float_type_) float_type_ = dtype;
    return type >= DType::kFloat16 && type == to_dtype(*float_type_);
  }

  Tensor allocate(int output, const Shape& shape, bool) override {
    const py::dtype dtype =
        op_.outputs[output].role == Role::kBool ? py::dtype::of<bool>() : *float_type_;
    return view_of(outputs[output] = py::array(dtype, Integers(shape.begin(), shape.end())));
  }

  const Op& op_;
  std::optional<py::dtype> float_type_;
};

std::vector<py::array> run(const std::string& name, const std::vector<py::array>& inputs,
                           const std::map<std::string, Attribute>& given, int threads) {
  const Op& op = find_op(name);
  Attributes attributes = op.defaults;
  for (const auto& [key, value] : given) {
    if (!attributes.count(key) || attributes[key].index() != value.index()) {
      reject(name, " has no attribute '", key, "' of that type");
    }
    attributes[key] = value;
  }
  const auto start = [](std::function<void()> work) { std::thread(std::move(work)).detach(); };
  const auto device = cpu::current_backend().make_device({threads, start});
  ArrayCall call(op, *device, attributes, inputs);
  op.run(call);
  return call.outputs;
}

}  // namespace
}  // namespace gs

PYBIND11_MODULE(_native, module) {
  using namespace gs;
  using namespace py::literals;
  module.attr("tensorflow_version") = GS_TENSORFLOW_VERSION;
  module.attr("compiler") = GS_COMPILER;
  module.attr("cuda_version") = GS_CUDA_VERSION;
  module.attr("cuda_architectures") = GS_CUDA_ARCHITECTURES;

  module.def("backends", [] {
    py::dict runs_here;
    for (const cpu::Backend* backend : cpu::backends())
      runs_here[backend->name.c_str()] = backend->runs_here;
    return runs_here;
  });
  module.def("current_backend", [] { return cpu::current_backend().name; });
  module.def("use_backend", cpu::use_backend, "name"_a);
  module.def("op_names", [] {
    std::vector<std::string> names;
    for (const Op& op : all_ops()) names.push_back(op.name);
    return names;
  });
  module.def("run", run, "name"_a, "inputs"_a, "attributes"_a = py::dict(), "threads"_a = 1);
}
