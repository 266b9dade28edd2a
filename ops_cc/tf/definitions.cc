// Registers every op of the core with TensorFlow: its signature and its shape function.
#include "tf/definitions.h"

#include "absl/strings/str_join.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/tensor.h"

namespace gs::tf {
namespace {

std::string spec_of(const Port& port) {
  constexpr const char* kTypes[] = {"T", "bool", "Index", "int64"};
  return port.name + (port.is_list ? ": N * " : ": ") + kTypes[static_cast<int>(port.role)];
}

struct AttributeSpec {
  std::string operator()(bool value) const { return value ? "bool = true" : "bool = false"; }
  std::string operator()(int64_t value) const { return "int = " + std::to_string(value); }
  std::string operator()(const std::string& value) const { return "string = '" + value + "'"; }
  std::string operator()(const Integers& values) const {
    return "list(int) = [" + absl::StrJoin(values, ", ") + "]";
  }
};

Shape size_shape(InferenceContext* context, int input) {
  const tensorflow::Tensor* size = context->input_tensor(input);
  return size && size->dims() == 0 ? size_as_shape(size->scalar<int64_t>()()) : Shape{kUnknown};
}

absl::Status infer_shapes(const Op& op, InferenceContext* context) {
  Attributes attributes;
  TF_RETURN_IF_ERROR(read_attributes(op, context, attributes));
  for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->UnknownShape());
  return guarded(op.name, [&] {
    Shapes inputs;
    for (int i = 0; i < context->num_inputs(); ++i) {
      const auto shape = naming_errors(op.name, [&] {
        return op.input_role(i) == Role::kSize ? size_shape(context, i) : input_shape(context, i);
      });
      if (!shape) return;
      inputs.push_back(*shape);
    }
    const Shapes shapes = op.output_shapes(inputs, attributes);
    for (size_t i = 0; i < shapes.size(); ++i) set_output_shape(context, i, shapes[i]);
  });
}

bool register_definitions() {
  for (const Op& op : all_ops()) {
    tensorflow::OpDefBuilder builder(type_name(op));
    builder.Attr("T: {half, bfloat16, float, double}");
    if (op.has_list()) builder.Attr("N: int >= 1");
    for (const Port& input : op.inputs) {
      builder.Input(spec_of(input));
      if (input.role == Role::kIndex) builder.Attr("Index: {int32, int64}");
    }
    for (const Port& output : op.outputs) builder.Output(spec_of(output));
    for (const auto& [name, value] : op.defaults) {
      builder.Attr(name + ": " + std::visit(AttributeSpec{}, value));
    }
    builder.SetShapeFn([&op](InferenceContext* context) { return infer_shapes(op, context); });
    tensorflow::OpRegistry::Global()->Register(
        [builder](tensorflow::OpRegistrationData* data) { return builder.Finalize(data); });
  }
  return true;
}

const bool registered = register_definitions();

}  // namespace

std::optional<Shape> input_shape(InferenceContext* context, int input) {
  const auto handle = context->input(input);
  if (!context->RankKnown(handle)) return std::nullopt;
  Shape shape;
  for (int axis = 0; axis < context->Rank(handle); ++axis) {
    shape.push_back(context->Value(context->Dim(handle, axis)));
  }
  return shape;
}

void set_output_shape(InferenceContext* context, int output, const Shape& shape) {
  std::vector<tensorflow::shape_inference::DimensionHandle> dims;
  for (int64_t dim : shape) dims.push_back(context->MakeDim(dim));
  context->set_output(output, context->MakeShape(dims));
}

}  // namespace gs::tf
