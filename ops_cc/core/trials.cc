#include "core/trials.h"

#include <cmath>
#include <cstring>

namespace gs {
namespace {

// Of the largest element. The two devices add in other orders.
constexpr double kTolerance = 1e-4;
// The length of the axis that every index points into.
constexpr int64_t kPlaces = 45;

struct EngineTrial {
  const char *engine, *op;
  Shapes inputs;
  Attributes attributes = {};
};

std::vector<EngineTrial> engine_trials() {
  const auto along = [](int64_t axis) {
    return Attributes{{"axes", Integers{axis}}, {"all_axes", false}};
  };
  const Attributes layers{{"activations", std::string("tanh,linear")}};
  return {{"elementwise ops", "Multiply", {{70, 45}, {45}}},
          {"elementwise ops", "Tanh", {{70, 45}}},
          {"reductions", "ReduceSum", {{70, 300}}, along(1)},
          {"reductions", "ReduceMax", {{300, 70}}, along(0)},
          {"softmax", "Softmax", {{70, 45}}},
          {"products", "Matmul", {{70, 45}, {45, 33}}},
          {"large products", "Matmul", {{512, 512}, {512, 256}}},
          {"networks", "Network", {{70, 2}, {2, 20}, {20}, {20, 3}, {3}}, layers},
          {"gathers", "Gather", {{kPlaces, 7}, {70}, {}}},
          {"scatters", "ScatterAdd", {{70, 7}, {70}, {}}}};
}

// Its reals have few digits, so TF32 takes them as they are.
Tensor sample(Device& host, const Shape& shape, Role role, uint32_t seed) {
  Tensor tensor = allocate(host, role == Role::kFloat ? DType::kFloat32 : DType::kInt64, shape);
  tensor.is_on_host = role == Role::kSize;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const int64_t drawn = (seed = seed * 1664525 + 1013904223) >> 16;
    if (role == Role::kFloat) {
      static_cast<float*>(tensor.data)[i] = (drawn % 33 - 16) / 16.0f;
    } else {
      static_cast<int64_t*>(tensor.data)[i] = role == Role::kSize ? kPlaces : drawn % kPlaces;
    }
  }
  return tensor;
}

class Results final : public Outputs {
 public:
  explicit Results(Device& device) : device_(device) {}

  Tensor allocate(int output, const Shape& shape, int) override {
    return tensors[output] = gs::allocate(device_, DType::kFloat32, shape);
  }

  std::map<int, Tensor> tensors;

 private:
  Device& device_;
};

bool agree(const Tensor& expected, const std::vector<float>& found) {
  const auto* values = static_cast<const float*>(expected.data);
  double largest = 0;
  for (size_t i = 0; i < found.size(); ++i)
    largest = std::max<double>(largest, std::abs(values[i]));
  return std::equal(found.begin(), found.end(), values,
                    [&](double a, double b) { return std::abs(a - b) <= kTolerance * largest; });
}

using Work = std::function<void(Device&, const Tensors&, Outputs&)>;

// The first output in which the two devices differ.
std::optional<int> first_wrong(Device& host, Placement::Gpu& gpu, const Tensors& inputs,
                               const Work& work) {
  Results expected(host), found(*gpu.device);
  work(host, inputs, expected);
  Tensors copies = inputs;
  for (Tensor& copy : copies) {
    if (copy.is_on_host) continue;
    const void* const values = copy.data;
    copy = allocate(*gpu.device, copy.dtype, copy.shape);
    gpu.transfers->upload(values, copy.bytes(), copy.data);
  }
  gpu.transfers->wait();
  work(*gpu.device, copies, found);
  for (const auto& [output, tensor] : expected.tensors) {
    std::vector<float> values(tensor.size());
    gpu.device->read(found.tensors.at(output).data, tensor.bytes(), values.data());
    if (!agree(tensor, values)) return output;
  }
  return std::nullopt;
}

std::string complaint(const std::string& what) {
  return "this card has " + what +
         " in a self-test. Please report that, with what `python -m gradsmith check` prints";
}

}  // namespace

// No lock is held meanwhile, since the compiler waits for Python's.
std::string Trials::cached(Verdict& verdict, const std::function<std::string()>& reach) {
  if (const std::lock_guard lock(mutex_); verdict) return *verdict;
  std::string found;
  try {
    found = reach();
  } catch (const Interrupted&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;  // A later op tries again.
  } catch (const Unavailable&) {
    // A compiler is missing, which real work will say for itself.
  } catch (const std::exception& error) {
    found = complaint(std::string("failed (") + error.what() + ")");
  }
  const std::lock_guard lock(mutex_);
  return *(verdict = found);
}

std::string Trials::of_engines(Device& host, Placement::Gpu& gpu) {
  return cached(engines_, [&]() -> std::string {
    for (const EngineTrial& trial : engine_trials()) {
      const Op& op = find_op(trial.op);
      Attributes attributes = trial.attributes;
      attributes.insert(op.defaults.begin(), op.defaults.end());
      Tensors inputs;
      for (const Shape& shape : trial.inputs) {
        inputs.push_back(sample(host, shape, op.input_role(inputs.size()), inputs.size()));
      }
      const auto run = [&](Device& device, const Tensors& given, Outputs& outputs) {
        op.run(device, attributes, given, outputs);
      };
      if (first_wrong(host, gpu, inputs, run))
        return complaint(std::string("given wrong results for ") + trial.engine);
    }
    return "";
  });
}

std::string Trials::of_kernels(Device& host, Placement::Gpu& gpu, Executable::Kind kind) {
  return cached(kind == Executable::Kind::kNests ? nests_ : launches_, [&]() -> std::string {
    for (const Compiler::Trial& trial : trial_kernels(kind)) {
      Tensors inputs;
      for (const Shape& shape : trial.inputs) {
        const auto sizes = trial.sizes.find(inputs.size());
        const bool is_given = sizes != trial.sizes.end();
        inputs.push_back(sample(host, shape, is_given ? Role::kSize : Role::kFloat, inputs.size()));
        if (is_given) std::memcpy(inputs.back().data, sizes->second.data(), inputs.back().bytes());
      }
      const UserKernel kernel(trial.graph);
      const std::vector<bool> wanted(trial.forms.size(), true);
      const auto wrong = first_wrong(host, gpu, inputs, [&](Device& device, auto& in, auto& out) {
        kernel.executable_for(device, in, wanted).run(device, in, out);
      });
      if (wrong) return complaint("given wrong results for kernels with " + trial.forms[*wrong]);
    }
    return "";
  });
}

}  // namespace gs
