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

Shapes Op::output_shapes(const Shapes& shapes, const Attributes& attributes) const {
  return naming_errors(name, [&] { return shape_rule(shapes, attributes); });
}

void Op::run(Device& device, const Attributes& attributes, Tensors given, Outputs& results) const {
  naming_errors(name, [&] {
    Shapes shapes;
    shapes.reserve(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Tensor& input = given[i];
      if (inputs[i].role != Role::kSize) {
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
    Call call(device, attributes, std::move(given), results, std::move(shapes));
    for (size_t i = 0; i < outputs.size(); ++i) {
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
    if (input.role == Role::kFloat) op.outputs.push_back(("grad_" + input.name).c_str());
  }
  if (takes_outputs)
    op.inputs.insert(op.inputs.end(), forward.outputs.begin(), forward.outputs.end());

  op.shape_rule = [forward, ports = op.inputs](const Shapes& shapes, const Attributes& attributes) {
    const size_t count = forward.inputs.size();
    const Shapes results = forward.shape_rule({&shapes[1], &shapes[1] + count}, attributes);
    const auto expect = [&](size_t input, const Shape& shape) {
      if (!compatible(shapes[input], shape)) {
        reject(ports[input].name, " must have shape ", shape, ", not ", shapes[input]);
      }
    };
    expect(0, results[0]);
    for (size_t i = 1 + count; i < shapes.size(); ++i) expect(i, results[i - 1 - count]);

    Shapes gradients;
    for (size_t i = 1; i <= count; ++i) {
      if (ports[i].role != Role::kFloat) continue;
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
    add_network_ops(*ops);
    add_indexing_ops(*ops);
    return ops;
  }();
  return *ops;
}

}  // namespace gs
