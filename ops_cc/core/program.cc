#include "core/program.h"

#include "core/error.h"
#include "core/ops/indexing.h"
#include "core/plan.h"

namespace gs {
namespace {

bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

// Generated code never meets the 16-bit types: they are converted on the way in and out.
DType seen_as(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

void report(const Fault& fault) {
  if (fault.index == Fault::kZeroDivisor) reject("an integer is divided by zero");
  if (fault.index == Fault::kInvalid) {
    reject("an index that comes from a NaN, an infinity or a huge number is out of range [0, ",
           fault.size, ")");
  }
  reject_index("index", fault.index, fault.size);
}

}  // namespace

Program::Program(Device& device, const std::string& plan, const std::string& code_path) {
  PlanReader reader(plan);
  bounds_ = reader.list([&] { return Bounds{reader.next(), reader.next()}; });
  for (auto* buffers : {&inputs_, &outputs_, &temporaries_}) {
    *buffers = reader.list([&] { return Buffer{reader.next<DType>(), reader.numbers()}; });
  }
  checks_indices_ = reader.next<bool>();
  nests_ = reader.list([&] {
    return Nest{reader.numbers(),
                reader.numbers(),
                reader.numbers(),
                reader.next(),
                reader.next<NestSize::Lanes>(),
                reader.next(),
                reader.list([&] { return Slot{reader.next(), reader.next<Use>()}; }),
                nullptr};
  });
  const auto find = device.load(code_path);
  for (size_t i = 0; i < nests_.size(); ++i) nests_[i].code = find("nest" + std::to_string(i));
}

std::optional<Program::Lengths> Program::match(const std::vector<Tensor>& inputs) const {
  if (inputs.size() != inputs_.size()) return std::nullopt;
  Lengths lengths(bounds_.size(), kUnknown);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [dtype, extents] = inputs_[i];
    const Shape& shape = inputs[i].shape;
    if (seen_as(inputs[i].dtype) != dtype || shape.rank() != static_cast<int>(extents.size())) {
      return std::nullopt;
    }
    for (int axis = 0; axis < shape.rank(); ++axis) {
      const int64_t extent = extents[axis];
      if (extent < 0 && lengths[~extent] == kUnknown && bounds_[~extent].hold(shape[axis])) {
        lengths[~extent] = shape[axis];
      }
      if (shape[axis] != (extent < 0 ? lengths[~extent] : extent)) return std::nullopt;
    }
  }
  return lengths;
}

Shape Program::shape_of(const Extents& extents, const Lengths& lengths) {
  Shape shape;
  for (int64_t extent : extents) shape.push_back(extent < 0 ? lengths[~extent] : extent);
  return shape;
}

void Program::run(Device& device, const std::vector<Tensor>& inputs, const Lengths& lengths,
                  const Allocator& allocate_output) const {
  std::vector<Tensor> buffers, outputs;
  for (const Tensor& input : inputs) {
    buffers.push_back(is_half(input.dtype) ? promoted(device, input) : input);
  }
  for (const auto& [dtype, extents] : outputs_) {
    outputs.push_back(allocate_output(outputs.size(), shape_of(extents, lengths)));
    const Tensor& out = outputs.back();
    if (seen_as(out.dtype) != dtype) reject("output ", outputs.size() - 1, " has the wrong type");
    buffers.push_back(is_half(out.dtype) ? workspace_for(device, out) : out);
  }
  for (const auto& [dtype, extents] : temporaries_) {
    buffers.push_back(allocate(device, dtype, shape_of(extents, lengths)));
  }

  Frame frame;
  std::copy(lengths.begin(), lengths.end(), frame.lengths);
  Tensor fault;
  if (checks_indices_) {
    fault = scratch(device, DType::kFloat64, {sizeof(Fault) / sizeof(double)});
    assign(device, 0.0, fault);
  }
  frame.fault = static_cast<Fault*>(fault.data);
  for (const Nest& nest : nests_) run_nest(device, nest, lengths, buffers, frame);
  for (size_t i = 0; i < outputs.size(); ++i)
    finish(device, buffers[inputs.size() + i], outputs[i]);

  if (checks_indices_) {
    Fault found;
    device.read(fault.data, sizeof(found), &found);
    if (found.found) report(found);
  }
}

// Each segment folds or scatters into a copy of its own, and the engines merge the copies in order.
void Program::run_nest(Device& device, const Nest& nest, const Lengths& lengths,
                       const std::vector<Tensor>& buffers, Frame& frame) {
  NestSize size;
  size.items = shape_of(nest.grid, lengths).size();
  size.sweep = shape_of(nest.sweep, lengths).size();
  size.step_cost = nest.cost;
  for (int64_t length : shape_of(nest.inner, lengths))
    size.step_cost *= std::max<int64_t>(length, 1);
  size.lanes = nest.lanes;
  size.max_segment_length = nest.max_segment_length;
  for (const auto& [buffer, use] : nest.slots) {
    if (use != Use::kPlain)
      (use == Use::kScatter ? size.scattered : size.folded) += buffers[buffer].size();
  }
  const NestCut cut = device.cut(size);
  frame.items = size.items;
  frame.segments = cut.segments;
  frame.segment_length = cut.segment_length;

  std::vector<Tensor> copies;
  for (const auto& [buffer, use] : nest.slots) {
    const Tensor& whole = buffers[buffer];
    const int64_t count = use == Use::kPlain     ? 1
                          : use == Use::kScatter ? cut.scatter_copies
                                                 : cut.segments;
    const DType dtype = use == Use::kScatter ? DType::kFloat64 : whole.dtype;
    const bool in_place = count == 1 && dtype == whole.dtype;
    const Tensor& copy =
        copies.emplace_back(in_place ? whole : scratch(device, dtype, {count, whole.size()}));
    if (use == Use::kScatter) assign(device, 0.0, copy);
    frame.buffers[copies.size() - 1] = copy.data;
  }
  if (size.items > 0) device.run_nest(nest.code, frame, size);

  for (size_t i = 0; i < copies.size(); ++i) {
    const auto& [buffer, use] = nest.slots[i];
    const Tensor& whole = buffers[buffer];
    if (copies[i].data == whole.data || whole.size() == 0) continue;
    const Fold fold = use == Use::kScatter ? Fold::kSum : static_cast<Fold>(use);
    reduce(device, fold, {copies[i]}, whole.reshaped({whole.size()}));
  }
}

}  // namespace gs
