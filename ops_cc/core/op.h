// An op, described without any framework: its signature, its shape rule and its computation.
#pragma once

#include <map>
#include <string>
#include <variant>

#include "core/engines.h"
#include "core/error.h"
#include "core/outputs.h"

namespace gs {

enum class Role {
  kFloat,  // All such inputs and outputs of an op have the same type.
  kBool,
  kIndex,  // int32 or int64
  kSize,   // An int64 scalar on the host. Shape rules see it as the shape (value,).
};

struct Port {
  Port(const char* name, Role role = Role::kFloat) : name(name), role(role) {}

  // Stands for one or more tensors. An op may take one list, and then only floats.
  static Port list(const char* name) {
    Port port(name);
    port.is_list = true;
    return port;
  }

  std::string name;
  Role role;
  bool is_list = false;
};

using Integers = std::vector<int64_t>;
using Attribute = std::variant<bool, int64_t, std::string, Integers>;

struct Attributes : std::map<std::string, Attribute, std::less<>> {
  using map::map;

  template <class T>
  const T& get(std::string_view name) const {
    return std::get<T>(find(name)->second);
  }
};

// One execution of an op.
class Call {
 public:
  Call(Device& device, const Attributes& attributes, Tensors inputs, Outputs& outputs,
       Shapes shapes)
      : device(device),
        attributes(attributes),
        inputs(std::move(inputs)),
        outputs_(outputs),
        shapes_(std::move(shapes)) {}

  Device& device;
  const Attributes& attributes;
  const Tensors inputs;

  // Whether anything will read this output. If not, an op may leave it alone.
  bool wants(int output) const;
  Tensor output(int index) { return outputs_.allocate(index, shapes_[index], Outputs::kNoInput); }
  // May take over the memory of an input that has the same shape, and no other use.
  Tensor output_in_place(int index) {
    return outputs_.allocate(index, shapes_[index], Outputs::kAnyInput);
  }
  // Makes an output equal to an input of the same size.
  void pass_through(int input, int index);

 private:
  Outputs& outputs_;
  const Shapes shapes_;
};

struct Op {
  using ShapeRule = std::function<Shapes(const Shapes& inputs, const Attributes&)>;
  using Kernel = std::function<void(Call&)>;

  std::string name;
  std::vector<Port> inputs, outputs;
  Attributes defaults;
  // Rejects whatever the kernel could not run on, at trace time and again before each call.
  ShapeRule shape_rule;
  Kernel kernel;
  // Whether several of its threads may add to one place.
  bool scatters = false;

  bool has_list() const;
  bool takes(size_t count) const {
    return has_list() ? count >= inputs.size() : count == inputs.size();
  }
  // By the number of a tensor.
  Role input_role(size_t i) const { return i < inputs.size() ? inputs[i].role : Role::kFloat; }
  Role output_role(size_t i) const { return i < outputs.size() ? outputs[i].role : Role::kFloat; }

  // The rule and the kernel, with the op's name on their errors.
  Shapes output_shapes(const Shapes& inputs, const Attributes& attributes) const;
  void run(Device& device, const Attributes& attributes, Tensors given, Outputs& results) const;
};

// The companion `<name>Grad` of an op. It takes the gradient of the op's first output, the op's
// inputs and, if `takes_outputs`, its outputs. It gives a gradient for each floating-point input,
// of the shape (0,) for those whose numbers among its outputs are in the attribute `skip`.
Op gradient_of(const Op& forward, Op::Kernel kernel, bool takes_outputs = false);

// The shape that stands for an input of Role::kSize.
Shape size_as_shape(int64_t size);

const std::vector<Op>& all_ops();
const Op& find_op(std::string_view name);

// The families of ops, in ops/.
void add_elementwise_ops(std::vector<Op>& ops);
void add_reduction_ops(std::vector<Op>& ops);
void add_softmax_ops(std::vector<Op>& ops);
void add_product_ops(std::vector<Op>& ops);
void add_dense_ops(std::vector<Op>& ops);
void add_network_ops(std::vector<Op>& ops);
void add_indexing_ops(std::vector<Op>& ops);

}  // namespace gs
