// Under XLA, each op becomes a custom call of its own native code, which so keeps its results and
// its errors.
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/kernel.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/compiler/tf2xla/xla_op_registry.h"
#include "tf/context.h"
#include "xla/custom_call.h"

namespace gs::xla {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::XlaOpKernelContext;
using ::xla::ShapeUtil;

// An attribute in MLIR's syntax.
struct Literal {
  std::string operator()(bool value) const { return value ? "true" : "false"; }
  std::string operator()(int64_t value) const { return absl::StrCat(value, " : i64"); }
  std::string operator()(const Integers& values) const {
    return absl::StrCat("array<i64", values.empty() ? "" : ": ", absl::StrJoin(values, ", "), ">");
  }
  std::string operator()(const std::string& text) const {
    std::string quoted = "\"";
    for (unsigned char c : text) {
      const bool plain = absl::ascii_isprint(c) && c != '"' && c != '\\';
      quoted += plain ? std::string(1, c) : absl::StrFormat("\\%02X", c);
    }
    return quoted + '"';
  }
};

class CustomCall {
 public:
  CustomCall(XlaOpKernelContext* context, Attributes attributes)
      : attributes(std::move(attributes)), context_(context) {}

  Attributes attributes;

  Shape add_operand(int input) {
    const auto shape = context_->InputXlaShape(input);
    tf::throw_if_error(shape.status());
    if (shape->is_dynamic()) {
      reject("under XLA, the shape of an input must not depend on data, as that of pack does");
    }
    operands_.push_back(context_->Input(input));
    layouts_.push_back(row_major(shape->element_type(), shape->dimensions()));
    return Shape::of(shape->dimensions());
  }

  void emit(const char* target, const Shapes& shapes) const {
    std::vector<::xla::Shape> results;
    for (const Shape& shape : shapes) {
      const auto dims = tf::to_tensor_shape(shape).dim_sizes();
      results.push_back(row_major(context_->output_xla_type(results.size()), dims));
    }
    const auto entry = [](std::string* text, const auto& attribute) {
      absl::StrAppend(text, attribute.first, " = ", std::visit(Literal{}, attribute.second));
    };
    const ::xla::XlaOp call = ::xla::CustomCallWithLayout(
        context_->builder(), target, operands_, ShapeUtil::MakeTupleShape(results), layouts_,
        "{" + absl::StrJoin(attributes, ", ", entry) + "}", /*has_side_effect=*/false, {}, nullptr,
        ::xla::SCHEDULE_NONE, ::xla::API_VERSION_TYPED_FFI);
    for (size_t i = 0; i < results.size(); ++i) {
      context_->SetOutput(i, ::xla::GetTupleElement(call, i));
    }
  }

 private:
  static ::xla::Shape row_major(::xla::PrimitiveType type, absl::Span<const int64_t> dims) {
    return ShapeUtil::MakeShapeWithDescendingLayout(type, dims);
  }

  XlaOpKernelContext* context_;
  std::vector<::xla::XlaOp> operands_;
  std::vector<::xla::Shape> layouts_;
};

class OpLowering final : public tensorflow::XlaOpKernel {
 public:
  OpLowering(OpKernelConstruction* context, const Op& op) : XlaOpKernel(context), op_(op) {
    OP_REQUIRES_OK(context, tf::read_attributes(op, context, attributes_));
  }

  void Compile(XlaOpKernelContext* context) override {
    const auto lower = [&] {
      CustomCall call(context, attributes_);
      call.attributes[kOpAttribute] = op_.name;
      Shapes shapes;
      for (int i = 0; i < context->num_inputs(); ++i) {
        if (op_.input_role(i) != Role::kSize) {
          shapes.push_back(call.add_operand(i));
          continue;
        }
        int64_t size;
        tf::throw_if_error(context->ConstantInputAsIntScalar(i, &size));
        call.attributes[op_.inputs[i].name] = size;
        shapes.push_back(size_as_shape(size));
      }
      call.emit(kOpTarget, op_.shape_rule(shapes, attributes_));
    };
    OP_REQUIRES_OK(context, tf::guarded(op_.name, [&] { naming_errors(op_.name, lower); }));
  }

 private:
  const Op& op_;
  Attributes attributes_;
};

class KernelLowering final : public tensorflow::XlaOpKernel {
 public:
  explicit KernelLowering(OpKernelConstruction* context) : XlaOpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("graph", &graph_));
    OP_REQUIRES_OK(context, context->GetAttr("label", &label_));
  }

  void Compile(XlaOpKernelContext* context) override {
    const auto lower = [&] {
      CustomCall call(context, {{"graph", graph_}, {"label", label_}});
      OpenShapes shapes;
      for (int i = 0; i < context->num_inputs(); ++i) shapes.push_back(call.add_operand(i));
      if (const auto input = tf::sizes_input_of(*this)) {
        const auto sizes =
            context->InputExpression(*input).ResolveConstant(context->compiler()->client());
        if (sizes.ok() && sizes->has_value()) {
          const auto values = (*sizes)->flat<int64_t>();
          call.attributes[kSizesAttribute] = Integers(values.data(), values.data() + values.size());
          call.attributes[kSizesOperandAttribute] = int64_t{*input};
        }
      }
      Shapes results;
      for (const auto& shape : UserKernel::output_shapes(graph_, shapes, context->num_outputs())) {
        results.push_back(shape.value());
      }
      call.emit(kKernelTarget, results);
    };
    OP_REQUIRES_OK(context, tf::guarded(label_, [&] { naming_errors(label_, lower); }));
  }

 private:
  std::string graph_, label_;
};

// XLA ignores the seeds of TensorFlow's stateful draws too, and takes numbers of its own.
class RandomReserveLowering final : public tensorflow::XlaOpKernel {
 public:
  using XlaOpKernel::XlaOpKernel;

  void Compile(XlaOpKernelContext* context) override {
    const auto bound = [&](int64_t value) { return ::xla::ConstantR0(context->builder(), value); };
    const auto shape = ShapeUtil::MakeShape(::xla::S64, {tf::kRandomStateLength});
    context->SetOutput(0, ::xla::RngUniform(bound(0), bound(int64_t{1} << 62), shape));
  }
};

// REGISTER_XLA_OP would do nothing if any op had run before this library was loaded.
bool register_lowerings(const char* device_type) {
  for (const Op& op : all_ops()) {
    tf::register_kernel(tensorflow::KernelDefBuilder(tf::type_name(op).c_str()).Device(device_type),
                        [&op](auto* context) { return new OpLowering(context, op); });
  }
  for (const char* name : {tf::kKernelTypeName, tf::kLaunchTypeName}) {
    tf::register_kernel(tensorflow::KernelDefBuilder(name).Device(device_type),
                        [](auto* context) { return new KernelLowering(context); });
  }
  tf::register_kernel(tensorflow::KernelDefBuilder(tf::kRandomReserveTypeName).Device(device_type),
                      [](auto* context) { return new RandomReserveLowering(context); });
  return true;
}

const bool cpu_registered = register_lowerings("XLA_CPU_JIT");
const bool gpu_registered = register_lowerings("XLA_GPU_JIT");

// XLA learns only from this macro which arguments must be constants. It makes no kernel, because
// there is no such device.
REGISTER_XLA_OP(Name("GradsmithScatterAdd").Device("NO_DEVICE").CompileTimeConstantInput("size"),
                KernelLowering);

}  // namespace
}  // namespace gs::xla
