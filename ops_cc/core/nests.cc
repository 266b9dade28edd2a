#include "core/nests.h"

#include "core/error.h"
#include "core/ops/indexing.h"

namespace gs {
namespace {

// Code for the CPU never meets the 16-bit types: they are converted on the way in and out.
bool suits(DType given, DType buffer) {
  return given == buffer || (is_half(given) && buffer == DType::kFloat32);
}

void report(const Fault& fault) {
  if (fault.index == Fault::kZeroDivisor) reject("an integer is divided by zero");
  if (fault.index == Fault::kInvalid) {
    reject("an index that comes from a NaN, an infinity or a huge number is out of range [0, ",
           fault.size, ")");
  }
  reject_index("index", fault.index, fault.size);
}

}  // namespace

Nests::Nests(const Plan& plan)
    : rules_(plan), checks_indices_(plan.header()["checks_indices"].flag()) {
  for (const char* kind : {"input", "output", "temporary"}) {
    for (const auto& buffer : plan.all(kind)) {
      buffers_.push_back({buffer["type"].dtype(), rules_.read_dimensions(buffer["shape"])});
    }
  }
  input_count_ = plan.all("input").size();
  for (const auto& output : plan.all("output")) {
    outputs_.push_back({output["type"].dtype(), output["wanted"].flag()});
  }
  for (const auto& nest : plan.all("nest")) nests_.push_back(read_nest(nest));
  for (const Nest& nest : nests_) {
    for (const Slot& slot : nest.slots) scatters_ |= slot.use == Use::kScatter;
  }
}

Nests::Nest Nests::read_nest(const Plan::Record& record) const {
  const auto buffers = record["buffers"].list(Frame::kMaxBuffers);
  const auto uses = record["uses"].list(Frame::kMaxBuffers);
  if (uses.size() != buffers.size()) record["uses"].refuse();
  std::vector<Slot> slots;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Slot slot{buffers[i].index(buffers_.size()),
                    uses[i].choice<Use>({"sum", "max", "min", "scatter", "plain"})};
    const bool is_input = static_cast<size_t>(slot.buffer) < input_count_;
    const bool is_real = buffers_[slot.buffer].dtype >= DType::kFloat32;
    if (slot.use != Use::kPlain && (is_input || !is_real)) uses[i].refuse();
    slots.push_back(slot);
  }
  const auto optional_dimensions = [&](const char* field) {
    return record.has(field) ? rules_.read_dimensions(record[field]) : Dimensions{{true, 0}};
  };
  return {rules_.read_dimensions(record["grid"]),
          rules_.read_dimensions(record["sweep"]),
          rules_.read_dimensions(record["inner"]),
          record["cost"].integer(1),
          record["lanes"].choice<NestSize::Lanes>({"grid", "sweep", "inner"}),
          record["max_segment_length"].integer(),
          optional_dimensions("team_steps"),
          optional_dimensions("tile_items"),
          std::move(slots),
          nullptr};
}

void Nests::load(Device& device, const std::string& code_path) {
  const auto find = device.load(code_path);
  for (size_t i = 0; i < nests_.size(); ++i) nests_[i].code = find("nest" + std::to_string(i));
}

std::optional<Lengths> Nests::lengths_of(const Tensors& inputs) const {
  if (inputs.size() != input_count_) return std::nullopt;
  Lengths lengths = rules_.all_unknown();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool has_type = !inputs[i].is_on_host && suits(inputs[i].dtype, buffers_[i].dtype);
    if (!has_type || !rules_.bind(buffers_[i].dimensions, inputs[i].shape, lengths))
      return std::nullopt;
  }
  if (!rules_.derive(lengths)) return std::nullopt;
  if (std::count(lengths.begin(), lengths.end(), kUnknown)) return std::nullopt;
  return lengths;
}

bool Nests::takes(const Tensors& inputs) const { return lengths_of(inputs).has_value(); }

std::optional<OpenShapes> Nests::output_shapes(const OpenShapes& inputs) const {
  if (inputs.size() != input_count_) return std::nullopt;
  Lengths lengths = rules_.all_unknown();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] && !rules_.bind(buffers_[i].dimensions, *inputs[i], lengths)) return std::nullopt;
  }
  if (!rules_.derive(lengths)) return std::nullopt;
  OpenShapes shapes;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    shapes.push_back(shape_of(buffers_[input_count_ + i].dimensions, lengths));
  }
  return shapes;
}

void Nests::run(Device& device, const Tensors& inputs, Outputs& results) const {
  const Lengths lengths = lengths_of(inputs).value();
  Tensors buffers, outputs;
  for (const Tensor& input : inputs) {
    buffers.push_back(input.dtype == buffers_[buffers.size()].dtype ? input
                                                                    : promoted(device, input));
  }
  while (outputs.size() < outputs_.size()) {
    const auto& [dtype, dimensions] = buffers_[buffers.size()];
    const Tensor out =
        results.allocate(outputs.size(), shape_of(dimensions, lengths), Outputs::kNoInput);
    if (!suits(out.dtype, dtype)) reject("output ", outputs.size(), " has the wrong type");
    outputs.push_back(out);
    buffers.push_back(out.dtype == dtype ? out : workspace_for(device, out));
  }
  while (buffers.size() < buffers_.size()) {
    const auto& [dtype, dimensions] = buffers_[buffers.size()];
    buffers.push_back(allocate(device, dtype, shape_of(dimensions, lengths)));
  }

  Frame frame;
  // Any further ones belong to inputs that the code never reads.
  std::copy_n(lengths.begin(), std::min<size_t>(lengths.size(), Frame::kMaxLengths), frame.lengths);
  Tensor fault;
  if (checks_indices_) {
    fault = scratch(device, DType::kFloat64, {sizeof(Fault) / sizeof(double)});
    device.fill(fault.data, nullptr, sizeof(Fault));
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
void Nests::run_nest(Device& device, const Nest& nest, const Lengths& lengths,
                     const Tensors& buffers, Frame& frame) {
  NestSize size;
  size.items = shape_of(nest.grid, lengths).size();
  size.sweep = shape_of(nest.sweep, lengths).size();
  double inner_steps = 1;
  for (int64_t length : shape_of(nest.inner, lengths)) inner_steps *= std::max<int64_t>(length, 1);
  size.step_cost = nest.cost * inner_steps;
  size.team_steps = shape_of(nest.team_steps, lengths).size();
  size.tile_items = shape_of(nest.tile_items, lengths).size();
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
  frame.team_size = cut.team_size;
  frame.steps = std::min<double>(inner_steps * size.items * size.sweep, kMaxElements);

  Tensors copies;
  for (const auto& [buffer, use] : nest.slots) {
    const Tensor& whole = buffers[buffer];
    const auto [count, dtype] =
        use == Use::kScatter ? device.scatter_copies(frame, whole)
                             : ScatterCopies{use == Use::kPlain ? 1 : cut.segments, whole.dtype};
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
