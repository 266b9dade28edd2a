#include "core/nests.h"

#include <map>
#include <utility>

#include "core/error.h"
#include "core/ops/indexing.h"
#include "core/rounding.h"

namespace gs {
namespace {

// A multiple of every vector, and of what a GPU reads at once.
constexpr int64_t kArenaAlignment = 256;
// Of repeats, which are run by recursion.
constexpr size_t kMaxNesting = 64;

// Code for the CPU never meets the 16-bit types: they are converted on the way in and out.
bool suits(DType given, DType buffer) {
  return given == buffer || (is_half(given) && buffer == DType::kFloat32);
}

void report(const Fault& fault) {
  if (fault.index == Fault::kZeroDivisor) reject("an integer is divided by zero");
  if (fault.index == Fault::kSingular) reject("a matrix is not invertible");
  if (fault.index == Fault::kNotFinite) reject("a matrix holds a NaN or an infinity");
  if (fault.index == Fault::kMisfit) reject("an op is given a size that does not fit its tensor");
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
  const auto temporaries = plan.all("temporary");
  for (size_t i = 0, first = buffers_.size() - temporaries.size(); i < temporaries.size(); ++i) {
    buffers_[first + i].arena_slot = temporaries[i]["slot"].index(temporaries.size());
  }
  input_count_ = plan.all("input").size();
  for (const auto& output : plan.all("output")) {
    outputs_.push_back({output["type"].dtype(), output["wanted"].flag()});
  }
  read_commands(plan);
}

void Nests::read_commands(const Plan& plan) {
  std::vector<size_t> open;
  for (const auto& record : plan.records()) {
    const auto dimension = [&](const char* field) { return rules_.read_dimension(record[field]); };
    const bool is_in_strips = std::any_of(open.begin(), open.end(), [&](size_t i) {
      return std::holds_alternative<Strips>(commands_[i]);
    });
    const bool needs_host = record.name() == "strips" || record.name() == "measure" ||
                            record.name() == "routine" ||
                            (record.name() == "repeat" && record["is_while"].flag());
    if (is_in_strips && needs_host) {
      reject("the plan of the compiled code is damaged: strips hold a ", record.name());
    }
    if (record.name() == "product") {
      commands_.push_back(read_product(record));
    } else if (record.name() == "contraction") {
      commands_.push_back(
          Contraction{read_factors(record["buffers"]), record["keeps_ties"].flag(), {}});
    } else if (record.name() == "axis") {
      auto* const owner = commands_.empty() ? nullptr : std::get_if<Contraction>(&commands_.back());
      if (!owner) reject("the plan of the compiled code is damaged: an axis has no contraction");
      owner->axes.push_back(read_axis(record));
    } else if (record.name() == "nest") {
      Nest nest = read_nest(record);
      nest.is_step = !open.empty();
      for (Slot& slot : nest.slots) {
        scatters_ |= slot.use == Use::kScatter || slot.use == Use::kUpdate;
        if (slot.use == Use::kUpdate) slot.use = Use::kPlain;  // It needs no copies.
      }
      commands_.push_back(nest);
    } else if (record.name() == "strips") {
      const auto counter = [&](const char* field) { return rules_.read_counter(record[field]); };
      Strips strips{counter("counter"), counter("first"), dimension("rows"), {}, 0};
      for (const auto& item : record["totals"].list(buffers_.size())) {
        strips.totals.push_back(item.index(buffers_.size()));
      }
      open.push_back(commands_.size());
      commands_.push_back(strips);
    } else if (record.name() == "measure") {
      const int64_t buffer = record["buffer"].index(buffers_.size());
      const Buffer& count = buffers_[buffer];
      if (count.dtype != DType::kInt64 || !count.dimensions.empty()) record["buffer"].refuse();
      commands_.push_back(Measure{rules_.read_counter(record["length"]), buffer});
    } else if (record.name() == "routine") {
      commands_.push_back(read_routine(record));
    } else if (record.name() == "repeat") {
      if (record["is_while"].flag() && !checks_indices_) record["is_while"].refuse();
      if (open.size() == kMaxNesting) record["counter"].refuse();
      open.push_back(commands_.size());
      commands_.push_back(Repeat{rules_.read_counter(record["counter"]), dimension("start"),
                                 dimension("length"), dimension("limit"), dimension("stride"),
                                 record["reverse"].flag(), record["skips_last_chunk"].flag(),
                                 record["is_while"].flag(), 0});
    } else if (record.name() == "end") {
      if (open.empty()) reject("the plan of the compiled code is damaged: an end has no repeat");
      auto* const strips = std::get_if<Strips>(&commands_[open.back()]);
      (strips ? strips->end : std::get<Repeat>(commands_[open.back()]).end) = commands_.size();
      open.pop_back();
    }
  }
  if (!open.empty()) reject("the plan of the compiled code is damaged: a repeat has no end");
}

Nests::Nest Nests::read_nest(const Plan::Record& record) const {
  const auto buffers = record["buffers"].list(Frame::kMaxBuffers);
  const auto uses = record["uses"].list(Frame::kMaxBuffers);
  if (uses.size() != buffers.size()) record["uses"].refuse();
  std::vector<Slot> slots;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Slot slot{buffers[i].index(buffers_.size()),
                    uses[i].choice<Use>({"sum", "max", "min", "scatter", "plain", "update"})};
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
          record.has("min_segment_length") ? record["min_segment_length"].integer(1) : 1,
          optional_dimensions("team_steps"),
          optional_dimensions("tile_items"),
          optional_dimensions("steps"),
          std::move(slots),
          rules_.read_dimensions(record["lengths"], Frame::kMaxLengths),
          record["function"].text()};
}

void Nests::load(Device& device, const std::string& code_path) {
  const auto find = device.load(code_path);
  for (Command& command : commands_) {
    if (auto* nest = std::get_if<Nest>(&command)) nest->code = find(nest->function);
  }
}

std::optional<Lengths> Nests::given_lengths(const Tensors& inputs) const {
  if (inputs.size() != input_count_) return std::nullopt;
  Lengths lengths = rules_.at_first();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool has_type = !inputs[i].is_on_host && suits(inputs[i].dtype, buffers_[i].dtype);
    if (!has_type || !rules_.bind(buffers_[i].dimensions, inputs[i].shape, lengths))
      return std::nullopt;
  }
  return lengths;
}

bool Nests::takes(const Tensors& inputs) const {
  auto lengths = given_lengths(inputs);
  return lengths && rules_.derive(*lengths) &&
         !std::count(lengths->begin(), lengths->end(), kUnknown);
}

std::optional<OpenShapes> Nests::output_shapes(const OpenShapes& inputs) const {
  if (inputs.size() != input_count_) return std::nullopt;
  Lengths lengths = rules_.at_first();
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

std::vector<int64_t> Nests::lay_out(const std::vector<int64_t>& sizes) const {
  const Buffer* const temporaries = buffers_.data() + buffers_.size() - sizes.size();
  std::vector<int64_t> slots(sizes.size() + 1), starts;
  for (size_t i = 0; i < sizes.size(); ++i) {
    int64_t& size = slots[temporaries[i].arena_slot + 1];
    size = std::max(size, sizes[i]);
  }
  for (size_t i = 1; i < slots.size(); ++i) {
    if ((slots[i] += slots[i - 1]) > kMaxElements) throw std::bad_alloc();
  }
  for (size_t i = 0; i < sizes.size(); ++i) starts.push_back(slots[temporaries[i].arena_slot]);
  starts.push_back(slots.back());
  return starts;
}

Steps Nests::Repeat::positions(const Lengths& lengths) const {
  const auto value = [&](Dimension x) { return length_of(x, lengths); };
  return {value(start), value(length),   value(limit), std::max<int64_t>(value(stride), 1),
          reverse,      skips_last_chunk};
}

// The state of one run.
class Nests::Call {
 public:
  Call(const Nests& code, Device& device, Lengths given)
      : code_(code), device_(device), given_(std::move(given)) {
    derive_lengths();
    if (code.checks_indices_) {
      fault_ = scratch(device, DType::kFloat64, {sizeof(Fault) / sizeof(double)});
      device.fill(fault_.data, nullptr, sizeof(Fault));
    }
    frame_.fault = static_cast<Fault*>(fault_.data);
  }

  const Lengths& lengths() const { return lengths_; }

  // Takes the inputs and the outputs.
  void run(const Tensors& buffers) {
    buffers_.reserve(code_.buffers_.size());
    buffers_.assign(buffers.begin(), buffers.end());
    buffers_.resize(code_.buffers_.size());
    allocate_temporaries();
    run(0, code_.commands_.size());
  }

  // Throws if a check has failed.
  Fault read_fault() const {
    Fault fault{};
    if (code_.checks_indices_) device_.read(fault_.data, sizeof(fault), &fault);
    if (fault.found) report(fault);
    return fault;
  }

 private:
  void derive_lengths() {
    lengths_ = given_;
    if (!code_.rules_.derive(lengths_)) reject("a loop has too many steps");
    launches_.assign(code_.commands_.size(), std::nullopt);
    strips_jobs_.clear();
  }

  // One arena for those whose shapes have changed with the lengths, which at first is all.
  void allocate_temporaries() {
    const size_t first = code_.input_count_ + code_.outputs_.size();
    std::vector<int64_t> sizes(buffers_.size() - first);
    for (size_t i = first; i < buffers_.size(); ++i) {
      const auto& [dtype, dimensions, _] = code_.buffers_[i];
      const Shape shape = shape_of(dimensions, lengths_);
      if (buffers_[i].data && buffers_[i].shape == shape) continue;
      buffers_[i] = {nullptr, dtype, shape};
      if (shape.size() > kMaxElements) throw std::bad_alloc();
      sizes[i - first] = round_up(buffers_[i].bytes(), kArenaAlignment);
    }
    if (sizes.empty()) return;
    const std::vector<int64_t> starts = code_.lay_out(sizes);
    const Tensor arena = allocate(device_, DType::kBool, {starts.back()});
    for (size_t i = first; i < buffers_.size(); ++i) {
      if (buffers_[i].data) continue;
      buffers_[i].data = static_cast<char*>(arena.data) + starts[i - first];
      buffers_[i].owner = arena.owner;
    }
  }

  void run(size_t begin, size_t end) {
    for (size_t i = begin; i < end;) {
      const Command& command = code_.commands_[i++];
      if (const auto* nest = std::get_if<Nest>(&command)) {
        std::optional<Launch>& launch = launches_[i - 1];
        if (!launch) launch = launch_of(device_, *nest, lengths_, buffers_);
        run_nest(device_, *nest, *launch, lengths_, buffers_, frame_);
      } else if (const auto* measure = std::get_if<Measure>(&command)) {
        run_measure(*measure);
      } else if (const auto* routine = std::get_if<Routine>(&command)) {
        run_routine(device_, *routine, lengths_, buffers_);
      } else if (const auto* product = std::get_if<Product>(&command)) {
        run_product(device_, *product, lengths_, buffers_);
      } else if (const auto* contraction = std::get_if<Contraction>(&command)) {
        const auto buffer = [&](int k) -> Tensor& { return buffers_[contraction->buffers[k]]; };
        device_.contract({buffer(0).dtype, contraction->at(lengths_), buffer(0).data,
                          buffer(1).data, buffer(2).data, contraction->keeps_ties});
      } else if (const auto* strips = std::get_if<Strips>(&command)) {
        run_strips(*strips, i);
        i = strips->end;
      } else {
        run_repeat(std::get<Repeat>(command), i);
        i = std::get<Repeat>(command).end;
      }
    }
  }

  void set_counter(int64_t counter, int64_t value) { given_[counter] = lengths_[counter] = value; }

  void run_strips(const Strips& strips, size_t body) {
    if (code_.runs_whole(body - 1, lengths_)) return run_as_one_strip(strips, body);
    auto job = strips_jobs_.find(body);
    if (job == strips_jobs_.end())
      job = strips_jobs_.emplace(body, code_.strips_job(body - 1, lengths_, buffers_)).first;
    device_.run_strips(job->second, lengths_, frame_);
  }

  void run_as_one_strip(const Strips& strips, size_t body) {
    const Tensors shared = buffers_;
    set_counter(strips.first, 0);
    set_counter(strips.counter, length_of(strips.rows, lengths_));
    allocate_temporaries();
    run(body, strips.end);
    set_counter(strips.counter, 0);
    buffers_ = shared;
  }

  void run_measure(const Measure& measure) {
    read_fault();  // After one, the number may be any.
    int64_t length;
    device_.read(buffers_[measure.buffer].data, sizeof(length), &length);
    length = std::max<int64_t>(length, 0);
    if (std::exchange(given_[measure.counter], length) == length) return;
    derive_lengths();
    allocate_temporaries();
  }

  // Steps past the end of a `while` change nothing. A quarter more of them spare most of the waits.
  void run_repeat(const Repeat& repeat, size_t body) {
    int64_t taken = 0, next_read = 1;
    for (const int64_t position : repeat.positions(lengths_)) {
      device_.poll();
      set_counter(repeat.counter, position);
      const bool is_read = repeat.is_while && ++taken == next_read;
      if (is_read) clear_signal();
      run(body, repeat.end);
      if (!is_read) continue;
      if (!read_fault().goes_on) return;
      next_read += std::clamp<int64_t>(taken / 4, 1, device_.most_unread_steps());
    }
  }

  void clear_signal() { device_.fill(&frame_.fault->goes_on, nullptr, sizeof(Fault::goes_on)); }

  const Nests& code_;
  Device& device_;
  Lengths given_, lengths_;
  Tensors buffers_;
  // By command. The steps of a loop all have the same.
  std::vector<std::optional<Launch>> launches_;
  std::map<size_t, StripsJob> strips_jobs_;
  Tensor fault_;
  Frame frame_;
};

void Nests::run(Device& device, const Tensors& inputs, Outputs& results) const {
  Call call(*this, device, given_lengths(inputs).value());
  Tensors buffers, outputs;
  buffers.reserve(inputs.size() + outputs_.size());
  outputs.reserve(outputs_.size());
  for (const Tensor& input : inputs) {
    buffers.push_back(input.dtype == buffers_[buffers.size()].dtype ? input
                                                                    : promoted(device, input));
  }
  while (outputs.size() < outputs_.size()) {
    const auto& [dtype, dimensions, _] = buffers_[buffers.size()];
    const Tensor out =
        results.allocate(outputs.size(), shape_of(dimensions, call.lengths()), Outputs::kNoInput);
    if (!suits(out.dtype, dtype)) reject("output ", outputs.size(), " has the wrong type");
    outputs.push_back(out);
    buffers.push_back(out.dtype == dtype ? out : workspace_for(device, out));
  }
  call.run(buffers);
  for (size_t i = 0; i < outputs.size(); ++i)
    finish(device, buffers[inputs.size() + i], outputs[i]);
  call.read_fault();
}

Nests::Launch Nests::launch_of(const Device& device, const Nest& nest, const Lengths& lengths,
                               const Tensors& buffers) {
  NestSize size;
  size.items = shape_of(nest.grid, lengths).size();
  size.sweep = shape_of(nest.sweep, lengths).size();
  double inner_steps = 1;
  for (int64_t length : shape_of(nest.inner, lengths)) inner_steps *= std::max<int64_t>(length, 1);
  size.repeats = shape_of(nest.steps, lengths).size();
  size.step_cost = nest.cost * inner_steps * std::max<int64_t>(size.repeats, 1);
  size.team_steps = shape_of(nest.team_steps, lengths).size();
  size.tile_items = shape_of(nest.tile_items, lengths).size();
  size.is_step = nest.is_step;
  size.lanes = nest.lanes;
  size.max_segment_length = nest.max_segment_length;
  size.min_segment_length = nest.min_segment_length;
  for (const auto& [buffer, use] : nest.slots) {
    if (use != Use::kPlain)
      (use == Use::kScatter ? size.scattered : size.folded) += buffers[buffer].size();
  }
  const int64_t steps = std::min<double>(inner_steps * size.items * size.sweep, kMaxElements);
  return {size, device.cut(size), steps};
}

// Each segment folds or scatters into a copy of its own, and the engines merge the copies in order.
void Nests::run_nest(Device& device, const Nest& nest, const Launch& launch, const Lengths& lengths,
                     const Tensors& buffers, Frame& frame) {
  const auto& [size, cut, steps] = launch;
  frame.items = size.items;
  frame.segments = cut.segments;
  frame.segment_length = cut.segment_length;
  frame.team_size = cut.team_size;
  frame.steps = steps;
  lengths_into(frame.lengths, nest.lengths, lengths);

  // Most buffers are written in place, and a small step cannot afford a Tensor for each.
  std::vector<std::pair<Slot, Tensor>> copies;
  void** place = frame.buffers;
  for (const Slot& slot : nest.slots) {
    const Tensor& whole = buffers[slot.buffer];
    *place++ = whole.data;
    if (slot.use == Use::kPlain) continue;
    const bool scatters = slot.use == Use::kScatter;
    const auto [count, dtype] =
        scatters ? device.scatter_copies(frame, whole) : ScatterCopies{cut.segments, whole.dtype};
    const bool in_place = count == 1 && dtype == whole.dtype;
    const Tensor& copy =
        in_place ? whole
                 : copies.emplace_back(slot, scratch(device, dtype, {count, whole.size()})).second;
    if (scatters) assign(device, 0.0, copy);
    place[-1] = copy.data;
  }
  if (size.items > 0) device.run_nest(nest.code, frame, size);

  for (const auto& [slot, copy] : copies) {
    const Tensor& whole = buffers[slot.buffer];
    const Fold fold = slot.use == Use::kScatter ? Fold::kSum : static_cast<Fold>(slot.use);
    reduce(device, fold, {copy}, whole.reshaped({whole.size()}));
  }
}

}  // namespace gs
