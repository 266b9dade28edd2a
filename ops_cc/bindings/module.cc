// gradsmith._native: facts about the build and the CPU, the engines on NumPy's buffers, and the
// way back to the compiler. It does not link TensorFlow, so it loads beside any version of it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cfenv>

#include "core/folder.h"
#include "core/kernel.h"
#include "core/op.h"
#include "cpu/backends.h"
#include "cpu/sigint.h"
#include "driver.h"

namespace py = pybind11;

namespace gs {
namespace {

// In the order of DType.
constexpr const char* kTypeNames[] = {"bool",     "int32",   "int64",  "float16",
                                      "bfloat16", "float32", "float64"};

DType to_dtype(const py::dtype& dtype) {
  const std::string name = py::str(dtype);
  const auto found = std::find(std::begin(kTypeNames), std::end(kTypeNames), name);
  if (found == std::end(kTypeNames)) reject("arrays of type ", name, " are not supported");
  return static_cast<DType>(found - kTypeNames);
}

Integers lengths_of(const Shape& shape) { return {shape.begin(), shape.end()}; }

Tensor view_of(const py::array& array) {
  if (!(array.flags() & py::array::c_style)) reject("arrays must be C-contiguous");
  Tensor tensor{const_cast<void*>(array.data()), to_dtype(array.dtype()), {}};
  for (int axis = 0; axis < array.ndim(); ++axis) tensor.shape.push_back(array.shape(axis));
  return tensor;
}

class Arrays final : public Outputs {
 public:
  Arrays(const Op& op, const std::vector<py::array>& arrays) : outputs(op.outputs.size()), op_(op) {
    if (!op.takes(arrays.size())) reject(op.name, " takes ", op.inputs.size(), " inputs");
    for (size_t i = 0; i < arrays.size(); ++i) {
      inputs.push_back(view_of(arrays[i]));
      if (!accepts(op.input_role(i), arrays[i].dtype())) {
        reject(op.name, ": ", op.inputs[std::min(i, op.inputs.size() - 1)].name,
               " has the wrong type");
      }
    }
  }

  Tensors inputs;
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

  Tensor allocate(int output, const Shape& shape, int) override {
    const py::dtype dtype =
        op_.output_role(output) == Role::kBool ? py::dtype::of<bool>() : *float_type_;
    outputs.resize(std::max<size_t>(outputs.size(), output + 1));
    return view_of(outputs[output] = py::array(dtype, lengths_of(shape)));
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
  Arrays arrays(op, inputs);
  Placement placement = cpu::current_backend().place({cpu::Threads::spawned(threads)});
  placement.run(op, attributes, arrays.inputs, arrays);
  return arrays.outputs;
}

std::atomic<unsigned long> main_thread;

bool is_constructing_an_exception() try {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    if (frame.attr("f_code").attr("co_name").cast<std::string>() != "__init__") continue;
    const py::object self = frame.attr("f_locals").attr("get")("self");
    if (PyExceptionInstance_Check(self.ptr())) return true;
  }
  return false;
} catch (const py::error_already_set&) {
  return false;
}

// TensorFlow's bindings would take an exception from the constructor of their own for a bug.
int raise_or_wait(void* kept) noexcept {
  if (is_constructing_an_exception() && Py_AddPendingCall(raise_or_wait, kept) == 0) return 0;
  std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(kept))->restore();
  return -1;
}

// An op can only fail with a status. So Python is told to raise this exception at its next step,
// which comes before TensorFlow's exception for that status has reached the user.
void raise_soon(py::error_already_set error) {
  Py_AddPendingCall(raise_or_wait, new py::error_already_set(std::move(error)));
}

bool signal_has_raised() {
  if (PyThread_get_thread_ident() != main_thread) return false;
  const py::gil_scoped_acquire lock;
  if (PyErr_CheckSignals() == 0) return false;
  raise_soon(py::error_already_set());
  return true;
}

// For the main thread, while Ctrl-C has its usual meaning. `stops` is a cpu::Stops.
py::object call_until_sigint(int stops, std::vector<std::string> labels,
                             const py::function& function) {
  const cpu::SigintRelay relay(static_cast<cpu::Stops>(stops), std::move(labels));
  try {
    return function();
  } catch (const py::error_already_set&) {
    if (!relay.has_fired()) throw;
    // A compiler that ran on this thread has taken the signal, and left its exception pending.
    if (PyErr_CheckSignals() == 0 && Py_MakePendingCalls() == 0)
      PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  }
}

// Ops flush subnormals to zero, which would change the constants that the compiler works out.
class DefaultRounding {
 public:
  DefaultRounding() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultRounding() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

// A graph is bytes to Python.
struct Graph {
  const std::string& text;
};

py::bytes for_python(Graph graph) { return graph.text; }

template <class Value>
const Value& for_python(const Value& value) {
  return value;
}

// Calls a method of the Python object, from any thread. No Python exception leaves it.
template <class Result, class... Arguments>
Result call(py::handle object, const char* method, const Arguments&... arguments) {
  const py::gil_scoped_acquire lock;
  const DefaultRounding rounding;
  try {
    return object.attr(method)(for_python(arguments)...).template cast<Result>();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) {  // KeyboardInterrupt or SystemExit
      raise_soon(error);
      throw Interrupted();
    }
    const std::string message = py::str(error.value());
    if (error.matches(PyExc_ValueError)) throw InvalidArgument(message);
    if (error.matches(PyExc_OSError)) throw Unavailable(message);
    throw std::runtime_error(error.what());
  }
}

void offer_compiler(py::object object) {
  if (object.is_none()) return set_compiler(nullptr);
  const py::handle handle = object.release();  // Kept for ever, so that no thread need free it.
  Compiler compiler;
  compiler.output_shapes = [handle](const std::string& graph, const auto& inputs) {
    std::vector<std::optional<Integers>> given;
    for (const auto& shape : inputs)
      given.push_back(shape ? std::optional(lengths_of(*shape)) : std::nullopt);
    OpenShapes shapes;
    for (const auto& lengths :
         call<decltype(given)>(handle, "output_shapes", Graph{graph}, given)) {
      shapes.push_back(lengths ? std::optional(Shape::of(*lengths)) : std::nullopt);
    }
    return shapes;
  };
  compiler.compile = [handle](const std::string& graph, const Tensors& inputs,
                              const std::vector<bool>& wanted, const std::string& target) {
    std::vector<Integers> shapes;
    for (const Tensor& input : inputs) shapes.push_back(lengths_of(input.shape));
    const auto [plan, path] = call<std::pair<std::string, std::string>>(
        handle, "compile", Graph{graph}, shapes, wanted, target);
    return Compiler::Code{plan, path};
  };
  compiler.run_in_stock_ops = [handle](const std::string& graph, const Tensors& inputs,
                                       Outputs& outputs, const std::string& cause) {
    const py::gil_scoped_acquire lock;
    std::vector<py::array> arrays;
    for (const Tensor& input : inputs) {
      const py::dtype dtype(kTypeNames[static_cast<int>(input.dtype)]);
      arrays.emplace_back(dtype, lengths_of(input.shape), input.data);
    }
    const auto results = call<std::optional<decltype(arrays)>>(handle, "run_in_stock_ops",
                                                               Graph{graph}, arrays, cause);
    for (size_t i = 0; results && i < results->size(); ++i) {
      const Tensor from = view_of((*results)[i]);
      const Tensor to = outputs.allocate(i, from.shape, Outputs::kNoInput);
      if (to.dtype != from.dtype) reject("output ", i, " has the wrong type");
      std::copy_n(static_cast<const char*>(from.data), from.bytes(), static_cast<char*>(to.data));
    }
    return results.has_value();
  };
  compiler.trials = [handle](Executable::Kind kind) {
    using Given = std::tuple<std::string, std::vector<Integers>, std::vector<std::string>,
                             std::map<int, Integers>>;
    const char* const method =
        kind == Executable::Kind::kNests ? "trials_of_nests" : "trials_of_launches";
    std::vector<Compiler::Trial> trials;
    for (const auto& [graph, inputs, forms, sizes] : call<std::vector<Given>>(handle, method)) {
      trials.push_back({graph, {}, forms, sizes});
      for (const Integers& lengths : inputs) trials.back().inputs.push_back(Shape::of(lengths));
    }
    return trials;
  };
  set_compiler(std::make_shared<Compiler>(std::move(compiler)));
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
  module.attr("max_network_layers") = kMaxNetworkLayers;
  module.attr("max_network_width") = kMaxNetworkWidth;
  module.attr("max_network_features") = kMaxNetworkFeatures;

  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  cpu::set_interrupt_hook(signal_has_raised);

  module.def("backends", [] {
    py::dict runs_here;
    for (const cpu::Backend* backend : cpu::backends())
      runs_here[backend->name.c_str()] = backend->runs_here;
    return runs_here;
  });
  module.def("call_until_sigint", call_until_sigint, "stops"_a, "labels"_a, "function"_a);
  module.def("current_backend", [] { return cpu::current_backend().name; });
  module.def("use_backend", cpu::use_backend, "name"_a);
  module.def("op_names", [] {
    std::vector<std::string> names;
    for (const Op& op : all_ops()) names.push_back(op.name);
    return names;
  });
  module.def("driver_version", cuda::driver_version);
  module.def("fallbacks", fallbacks);
  module.def("offer_compiler", offer_compiler, "compiler"_a);
  module.def("name_in_folder", KernelFolder::name_of, "graph"_a, "target"_a, "plan"_a, "code"_a);
  module.def("run", run, "name"_a, "inputs"_a, "attributes"_a = py::dict(), "threads"_a = 1);
}
