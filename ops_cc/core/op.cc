#include "core/op.h"

namespace gs {
namespace {

bool is_skipped(const Attributes& attributes, int output) {
  const auto skip = attributes.find("skip");
  if (skip == attributes.end()) return false;
  const auto& outputs = std::get<Integers>(skip->second);
  return std::count(outputs.begin(), outputs.end(), output);
}

}  // namespace

bool Call::wants(int output) const {
  return !is_skipped(attributes, output) && outputs_.is_read(output);
}

void Call::pass_through(int input, int index) {
  if (outputs_.share(input, index, shapes_[index])) return;
  assign(device, inputs[input].reshaped(shapes_[index]), output(index));
}

bool Op::has_list() const {
  return std::any_of(inputs.begin(), inputs.end(), [](const Port& port) { return port.is_list; });
}

Shapes Op::output_shapes(const Shapes& shapes, const Attributes& attributes) const {
  return naming_errors(name, [&] { return shape_rule(shapes, attributes); });
}

void Op::run(Device& device, const Attributes& attributes, Tensors given, Outputs& results) const {
  naming_errors(name, [&] {
    Shapes shapes;
    shapes.reserve(given.size());
    for (size_t i = 0; i < given.size(); ++i) {
      const Tensor& input = given[i];
      if (input_role(i) != Role::kSize) {
        shapes.push_back(input.shape);
      } else if (input.shape.rank() == 0) {
        shapes.push_back(size_as_shape(*static_cast<const int64_t*>(input.data)));
      } else {
        reject(inputs[i].name, " must be a scalar, not of shape ", input.shape);
      }
    }
    shapes = shape_rule(shapes, attributes);
    // The other axes of an empty result may be too long for any scratch memory.
    const auto is_empty = [](const Shape& shape) { return shape.size() == 0; };
    const auto is_index = [](const Port& port) { return port.role == Role::kIndex; };
    const bool idle = std::all_of(shapes.begin(), shapes.end(), is_empty) &&
                      std::none_of(inputs.begin(), inputs.end(), is_index);
    const size_t output_count = shapes.size();
    Call call(device, attributes, std::move(given), results, std::move(shapes));
    for (size_t i = 0; i < output_count; ++i) {
      if (idle || is_skipped(attributes, i)) call.output(i);
    }
    if (!idle) kernel(call);
  });
}

Op gradient_of(const Op& forward, Op::Kernel kernel, bool takes_outputs) {
  Op op{forward.name + "Grad", {"upstream"}, {}, forward.defaults, nullptr, std::move(kernel)};
  op.defaults["skip"] = Integers{};
  for (const Port& input : forward.inputs) {
    op.inputs.push_back(input);
    if (input.role == Role::kFloat) op.outputs.emplace_back(input).name = "grad_" + input.name;
  }
  if (takes_outputs)
    op.inputs.insert(op.inputs.end(), forward.outputs.begin(), forward.outputs.end());

  op.shape_rule = [forward, takes_outputs](const Shapes& shapes, const Attributes& attributes) {
    const size_t count = shapes.size() - 1 - takes_outputs * forward.outputs.size();
    const Shapes results = forward.shape_rule({&shapes[1], &shapes[1] + count}, attributes);
    const auto expect = [&](size_t input, const Shape& shape) {
      if (!compatible(shapes[input], shape)) {
        const std::string name = input ? forward.outputs[input - 1 - count].name : "upstream";
        reject(name, " must have shape ", shape, ", not ", shapes[input]);
      }
    };
    expect(0, results[0]);
    for (size_t i = 1 + count; i < shapes.size(); ++i) expect(i, results[i - 1 - count]);

    Shapes gradients;
    for (size_t i = 1; i <= count; ++i) {
      if (forward.input_role(i - 1) != Role::kFloat) continue;
      gradients.push_back(is_skipped(attributes, gradients.size()) ? Shape{0} : shapes[i]);
    }
    return gradients;
  };
  return op;
}

Shape size_as_shape(int64_t size) {
  if (size < 0) reject("size must not be negative, but is ", size);
  return {size};
}

const Op& find_op(std::string_view name) {
  for (const Op& op : all_ops()) {
    if (op.name == name) return op;
  }
  reject("there is no op '", name, "'");
}

const std::vector<Op>& all_ops() {
  // Never destroyed: TensorFlow's threads may still be running ops while the process exits.
  static const auto* const ops = [] {
    auto* ops = new std::vector<Op>;
    add_elementwise_ops(*ops);
    add_reduction_ops(*ops);
    add_softmax_ops(*ops);
    add_product_ops(*ops);
    add_dense_ops(*ops);
    add_network_ops(*ops);
    add_indexing_ops(*ops);
    return ops;
  }();
  return *ops;
}

}  // namespace gs
