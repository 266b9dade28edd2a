// GradsmithMakeSequence and GradsmithRunSequence, which run the ops of a graph one after another on
// the caller's thread (see python_ops/gradsmith/_tf/op_sequence.py).
//
// Values are numbered: the arguments of a run, the tensors that the sequence holds, and then the
// outputs of each op.
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/node_def.pb.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/public/version.h"

namespace gs::tf {
namespace {

using tensorflow::OpKernelContext;
using tensorflow::Tensor;

REGISTER_OP("GradsmithMakeSequence")
    .Input("function_name: string")
    .Input("argument_count: int32")
    .Input("held: Theld")
    // Serialized NodeDefs.
    .Input("nodes: string")
    // The numbers of each node's inputs in turn, and then those of the results.
    .Input("reads: int32")
    .Output("sequence: resource")
    .Attr("Theld: list(type) >= 0")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

REGISTER_OP("GradsmithRunSequence")
    .Input("sequence: resource")
    .Input("arguments: Tin")
    .Output("results: Tout")
    .Attr("Tin: list(type) >= 0")
    .Attr("Tout: list(type) >= 0")
    .SetShapeFn(tensorflow::shape_inference::UnknownShape);

absl::Status require(bool holds) {
  return holds ? absl::OkStatus() : absl::InvalidArgumentError("a sequence of ops is ill-formed");
}

// What an op may do to a variable without the cost of a kernel's call.
enum class Access { kNone, kRead, kAssign };

Access access_of(const tensorflow::OpKernel& kernel) {
  const std::string& type = kernel.type_string();
  return type == "ReadVariableOp"     ? Access::kRead
         : type == "AssignVariableOp" ? Access::kAssign
                                      : Access::kNone;
}

// It takes the op's operands, and adds its result. False if only the kernel knows what to do.
bool access_directly(Access access, const tensorflow::OpKernel& kernel,
                     std::vector<Tensor>& operands, std::vector<Tensor>& results) {
  if (access == Access::kNone || operands[0].NumElements() != 1) return false;
  const auto& handle = operands[0].flat<tensorflow::ResourceHandle>()(0);
  if (!handle.IsRefCounting()) return false;
  const auto variable = handle.GetResource<tensorflow::Var>();
  if (!variable.ok()) return false;
  const tensorflow::mutex_lock lock(*(*variable)->mu());
  Tensor& held = *(*variable)->tensor();
  // After a sparse access, a variable shares its memory with no tensor.
  if (!(*variable)->is_initialized || (*variable)->copy_on_read_mode) return false;
  if (!tensorflow::DataTypeCanUseMemcpy(held.dtype())) return false;
  if (access == Access::kRead) {
    if (held.dtype() != kernel.output_type(0)) return false;
    results.push_back(held);
  } else {
    if (held.dtype() != operands[1].dtype() || !held.IsSameSize(operands[1])) return false;
    held = std::move(operands[1]);
  }
  return true;
}

class Sequence final : public tensorflow::ResourceBase {
 public:
  std::string DebugString() const override { return function_name_; }

  absl::Status build(OpKernelContext* context) {
    const int last = context->num_inputs() - 1;
    const Tensor &name = context->input(0), &count = context->input(1);
    TF_RETURN_IF_ERROR(require(name.dims() == 0 && count.dims() == 0));
    function_name_ = name.scalar<tensorflow::tstring>()();
    argument_count_ = count.scalar<int32_t>()();
    for (int i = 2; i < last - 1; ++i) held_.push_back(context->input(i));

    const auto nodes = context->input(last - 1).flat<tensorflow::tstring>();
    const auto reads = context->input(last).flat<int32_t>();
    TF_RETURN_IF_ERROR(require(argument_count_ >= 0));
    value_count_ = argument_count_ + held_.size();
    const auto take_reads = [&](int64_t count) {
      TF_RETURN_IF_ERROR(require(count <= reads.size() - int64_t(reads_.size())));
      for (; count > 0; --count) {
        const int64_t value = reads_.emplace_back(Read{reads(reads_.size())}).value;
        TF_RETURN_IF_ERROR(require(0 <= value && value < value_count_));
      }
      return absl::OkStatus();
    };
    for (int64_t i = 0; i < nodes.size(); ++i) {
      TF_RETURN_IF_ERROR(add_kernel(nodes(i), context->device()));
      TF_RETURN_IF_ERROR(take_reads(ops_.back().kernel->num_inputs()));
      value_count_ += ops_.back().kernel->num_outputs();
    }
    TF_RETURN_IF_ERROR(take_reads(result_count_ = reads.size() - reads_.size()));

    is_read_.resize(value_count_);
    for (auto read = reads_.rbegin(); read != reads_.rend(); ++read) {
      read->is_last = !is_read_[read->value];
      is_read_[read->value] = true;
    }
    return absl::OkStatus();
  }

  absl::Status run(OpKernelContext* caller) const {
    TF_RETURN_IF_ERROR(require(caller->num_inputs() == 1 + argument_count_ &&
                               caller->num_outputs() == result_count_));
    std::vector<Tensor> values, operands;
    values.reserve(value_count_);
    for (int i = 1; i < caller->num_inputs(); ++i) values.push_back(caller->input(i));
    values.insert(values.end(), held_.begin(), held_.end());

    // The last reader is a value's only owner, and so may write to its memory.
    auto read = reads_.begin();
    const auto take = [&](const tensorflow::DataTypeVector& types) {
      operands.clear();
      for (const tensorflow::DataType type : types) {
        const auto [number, is_last] = *read++;
        if (values[number].dtype() != type) return false;
        operands.push_back(is_last ? std::move(values[number]) : values[number]);
      }
      return true;
    };

    OpKernelContext::Params params;
    params.step_id = caller->step_id();
    params.device = caller->device();
    params.resource_manager = caller->resource_manager();
    params.step_container = caller->step_container();
    params.cancellation_manager = caller->cancellation_manager();
    params.function_library = caller->function_library();
    params.runner = caller->runner();
    params.output_attr_array = default_attributes_.data();
    std::vector<tensorflow::TensorValue> inputs;
    for (const auto& [kernel, access] : ops_) {
      TF_RETURN_IF_ERROR(require(take(kernel->input_types())));
      if (access_directly(access, *kernel, operands, values)) continue;
      inputs.clear();
      for (Tensor& operand : operands) inputs.emplace_back(&operand);
      params.op_kernel = kernel.get(), params.inputs = inputs;
      OpKernelContext context(&params, kernel->num_outputs());
      kernel->Compute(&context);
      if (!context.status().ok()) return blaming(*kernel, context.status());
      for (int i = 0; i < kernel->num_outputs(); ++i) {
        const bool is_kept = is_read_[values.size()];
        if (is_kept) TF_RETURN_IF_ERROR(require(context.mutable_output(i)));
        values.push_back(is_kept ? std::move(*context.mutable_output(i)) : Tensor());
      }
    }
    TF_RETURN_IF_ERROR(require(take(caller->op_kernel().output_types())));
    for (int i = 0; i < result_count_; ++i) caller->set_output(i, std::move(operands[i]));
    return absl::OkStatus();
  }

 private:
  struct Op {
    std::unique_ptr<tensorflow::OpKernel> kernel;
    Access access;
  };

  struct Read {
    int64_t value;
    bool is_last = false;
  };

  absl::Status add_kernel(const tensorflow::tstring& serialized, tensorflow::DeviceBase* device) {
    tensorflow::NodeDef node;
    TF_RETURN_IF_ERROR(require(node.ParseFromString(std::string(serialized))));
    absl::Status status;
    auto kernel =
        tensorflow::CreateOpKernel(tensorflow::DEVICE_CPU, device, device->GetAllocator({}), node,
                                   TF_GRAPH_DEF_VERSION, &status);
    TF_RETURN_IF_ERROR(status);
    // Such an op may need more than a run has to give, as one that calls a function does.
    TF_RETURN_IF_ERROR(require(!kernel->AsAsync()));
    default_attributes_.resize(std::max<size_t>(default_attributes_.size(), kernel->num_outputs()));
    const Access access = access_of(*kernel);
    ops_.push_back({std::move(kernel), access});
    return absl::OkStatus();
  }

  // With the tags by which TensorFlow's Python finds the line that has made the op.
  absl::Status blaming(const tensorflow::OpKernel& kernel, const absl::Status& status) const {
    return {status.code(), absl::StrCat("{{function_node ", function_name_, "}} ", status.message(),
                                        "\n\t [[{{node ", kernel.name(), "}}]]")};
  }

  std::string function_name_;
  int64_t argument_count_, value_count_, result_count_;
  std::vector<Tensor> held_;
  std::vector<Op> ops_;
  std::vector<Read> reads_;
  std::vector<bool> is_read_;
  std::vector<tensorflow::AllocatorAttributes> default_attributes_;
};

class MakeSequence final : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    tensorflow::core::RefCountPtr<Sequence> sequence(new Sequence);
    OP_REQUIRES_OK(context, sequence->build(context));
    Tensor* handle;
    OP_REQUIRES_OK(context, context->allocate_output(0, {}, &handle));
    handle->scalar<tensorflow::ResourceHandle>()() =
        tensorflow::ResourceHandle::MakeRefCountingHandle(sequence.release(),
                                                          context->device()->name());
  }
};

class RunSequence final : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  bool IsExpensive() override { return false; }

  void Compute(OpKernelContext* context) override {
    OP_REQUIRES_OK(context, require(context->input(0).NumElements() == 1));
    tensorflow::core::RefCountPtr<Sequence> sequence;
    const auto& handle = context->input(0).flat<tensorflow::ResourceHandle>()(0);
    OP_REQUIRES_OK(context, tensorflow::LookupResource(context, handle, &sequence));
    OP_REQUIRES_OK(context, sequence->run(context));
  }
};

REGISTER_KERNEL_BUILDER(Name("GradsmithMakeSequence").Device(tensorflow::DEVICE_CPU), MakeSequence);
REGISTER_KERNEL_BUILDER(Name("GradsmithRunSequence").Device(tensorflow::DEVICE_CPU), RunSequence);

}  // namespace
}  // namespace gs::tf
