#include "core/launcher.h"

#include "core/error.h"

namespace gs {
namespace {

constexpr int64_t kTapeGrowth = 4;
// CUDA's own limits. No GPU has as much shared memory for a block as the last allows.
constexpr int64_t kMaxGridSide = 0x7fffffff, kMaxBlockThreads = Launch::kWideBlock,
                  kMaxBlockDepth = 64;
constexpr int64_t kMaxSharedBytes = 256 * 1024;

std::ostream& operator<<(std::ostream& stream, const Extent& extent) {
  return stream << Shape{extent.x, extent.y, extent.z};
}

Extent extent_of(const Shape& sides) {
  return {unsigned(sides[0]), unsigned(sides[1]), unsigned(sides[2])};
}

bool fits(const Shape& sides, int64_t least, int64_t most, double most_in_all) {
  const auto is_valid = [&](int64_t side) { return least <= side && side <= most; };
  return std::all_of(sides.begin(), sides.end(), is_valid) &&
         1.0 * sides[0] * sides[1] * sides[2] <= most_in_all;
}

// Sides may be negative, which a Shape would print as unknown.
std::string text_of(const Shape& sides) {
  return "(" + std::to_string(sides[0]) + ", " + std::to_string(sides[1]) + ", " +
         std::to_string(sides[2]) + ")";
}

void fill(Device& device, const Tensor* source, const Tensor& out) {
  if (source && source->dtype != out.dtype) return assign(device, source->reshaped(out.shape), out);
  if (source && source->data == out.data) return;
  device.fill(out.data, source ? source->data : nullptr, out.bytes());
}

}  // namespace

Launcher::Launcher(const Plan& plan) {
  const Plan::Record& header = plan.header();
  const size_t count = plan.all("input").size();
  sizes_input_ = header["sizes_input"].index(count);
  for (const auto& input : plan.all("input")) {
    inputs_.push_back({input["type"].dtype(), input.optional_index("like", count)});
  }
  for (const auto& output : plan.all("output")) {
    outputs_.push_back({output["type"].dtype(), output["wanted"].flag()});
    output_likes_.push_back(output["like"].index(count));
  }
  for (const auto& record : plan.all("buffer", Launch::kMaxBuffers)) {
    const Buffer buffer{
        record["type"].dtype(), record["like"].index(count), record.optional_index("source", count),
        record.optional_index("output", outputs_.size()),
        record["use"].choice<Use>({"read", "written", "summed", "summed_and_used"})};
    // A buffer is copied whole from its source, and to its output.
    if (buffer.source >= 0 && buffer.source != buffer.like &&
        inputs_[buffer.source].like != buffer.like) {
      record["source"].refuse();
    }
    if (buffer.source == sizes_input_) record["source"].refuse();
    if (buffer.output >= 0 &&
        (!outputs_[buffer.output].is_wanted || output_likes_[buffer.output] != buffer.like)) {
      record["output"].refuse();
    }
    buffers_.push_back(buffer);
  }
  for (const auto& array : plan.all("shared")) {
    shared_.push_back({array["element_size"].integer(1, 8), array["length"].integer(0, INT32_MAX),
                       array["unit"].integer(0, 8)});
  }
  for (const auto& site : plan.all("site")) sites_.push_back(site["text"].text());

  if (inputs_[sizes_input_].dtype != DType::kInt64) header["sizes_input"].refuse();
  const auto flat = header["flat"].list(std::size(is_flat_));
  if (flat.size() != std::size(is_flat_)) header["flat"].refuse();
  for (size_t side = 0; side < flat.size(); ++side) is_flat_[side] = flat[side].flag();
  has_tape_ = header["tape"].flag();
  has_barriers_ = header["barriers"].flag();
  has_loops_ = header["loops"].flag();
  is_serial_ = header["serial"].flag();
  race_check_ = header["race_check"].choice<RaceCheck>({"none", "sample", "all"});
  scatters_ = header["scatters"].flag();
  local_bytes_ = header["local_bytes"].integer(0, INT32_MAX);
}

void Launcher::load(Device& device, const std::string& code_path) {
  const auto find = device.load(code_path);
  narrow_code_ = find(device.entry_for(Launch::kNarrowBlock));
  wide_code_ = find(device.entry_for(kMaxBlockThreads));
}

std::optional<OpenShapes> Launcher::output_shapes(const OpenShapes& inputs) const {
  if (inputs.size() != inputs_.size()) return std::nullopt;
  OpenShapes shapes;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    shapes.push_back(outputs_[i].is_wanted ? inputs[output_likes_[i]] : Shape{0});
  }
  return shapes;
}

void Launcher::check(const Tensors& inputs) const {
  if (inputs.size() != inputs_.size()) reject("the loops take ", inputs_.size(), " inputs");
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [dtype, like] = inputs_[i];
    const Shape& shape = inputs[i].shape;
    if (inputs[i].dtype != dtype) reject("input ", i, " has the wrong type");
    if (inputs[i].is_on_host && static_cast<int64_t>(i) != sizes_input_) {
      reject("the sizes of the launch must be input ", sizes_input_, ", not ", i);
    }
    if (like < 0 && shape.size() != 1) reject("argument ", i, " must be one number, not ", shape);
    if (like >= 0 && shape != inputs[like].shape) {
      reject("an upstream gradient has the shape ", shape, ", not ", inputs[like].shape);
    }
  }
}

LaunchJob Launcher::job_for(Device& device, const Tensor& sizes) const {
  int64_t given[7];
  if (sizes.size() != 7) reject("a launch has 7 sizes, not ", sizes.shape);
  if (sizes.is_on_host) {
    std::copy_n(static_cast<const int64_t*>(sizes.data), std::size(given), given);
  } else {
    device.read(sizes.data, sizeof(given), given);
  }
  const Shape grid{given[0], given[1], given[2]}, block{given[3], given[4], given[5]};
  if (!fits(grid, 0, kMaxGridSide, kMaxElements / kMaxBlockThreads)) {
    reject("the grid ", text_of(grid), " has a negative side, or is too large");
  }
  if (!fits(block, 1, kMaxBlockThreads, kMaxBlockThreads) || block[2] > kMaxBlockDepth) {
    reject("a block must have 1 to ", kMaxBlockThreads, " threads, and at most ", kMaxBlockDepth,
           " along z, not ", text_of(block));
  }
  if (given[6] < 0 || given[6] > kMaxSharedBytes) {
    reject("shared_bytes must be from 0 to ", kMaxSharedBytes, ", not ", given[6]);
  }
  for (int side = 0; side < 6; ++side) {
    if (is_flat_[side] && given[side] != 1) reject("the launch has more axes than the loops allow");
  }

  LaunchJob job{{}, has_barriers_, has_loops_, is_serial_, local_bytes_, {}};
  Launch& launch = job.launch;
  launch.grid = extent_of(grid);
  launch.block = extent_of(block);
  launch.shared_bytes = given[6];
  for (const auto& [element_size, length, unit] : shared_) {
    const int64_t bytes = element_size * (unit ? launch.shared_bytes / unit : length);
    launch.shared_size += round_up(bytes, Launch::kSharedAlignment);
  }
  return job;
}

void Launcher::run(Device& device, const Tensors& inputs, Outputs& results) const {
  check(inputs);
  LaunchJob job = job_for(device, inputs[sizes_input_]);
  Launch& launch = job.launch;
  const void* const code = launch.block.size() <= Launch::kNarrowBlock ? narrow_code_ : wide_code_;

  std::vector<int> reusable(outputs_.size(), Outputs::kNoInput);
  for (const Buffer& buffer : buffers_) {
    // A launch that is repeated needs its inputs again.
    if (buffer.output >= 0 && !has_tape_) reusable[buffer.output] = buffer.source;
  }
  Tensors outputs, tensors;
  for (const auto& [dtype, is_wanted] : outputs_) {
    const int i = outputs.size();
    const Shape shape = is_wanted ? inputs[output_likes_[i]].shape : Shape{0};
    outputs.push_back(results.allocate(i, shape, reusable[i]));
    if (outputs[i].dtype != dtype) reject("output ", i, " has the wrong type");
  }
  const auto is_borrowed = [](const Buffer& buffer) {
    return buffer.use == Use::kRead && buffer.source >= 0 && buffer.output < 0;
  };
  for (const Buffer& buffer : buffers_) {
    const bool is_output = buffer.output >= 0 && outputs[buffer.output].dtype == buffer.dtype;
    const int i = tensors.size();
    tensors.push_back(is_borrowed(buffer) ? inputs[buffer.source]
                      : is_output ? outputs[buffer.output]
                                  : allocate(device, buffer.dtype, inputs[buffer.like].shape));
    launch.buffers[i] = tensors[i].data;
    launch.sizes[i] = tensors[i].size();
    if (buffer.use >= Use::kSummed)
      job.sums.push_back({i, buffer.dtype, buffer.use > Use::kSummed});
  }

  const int64_t longest_tape = LaunchJob::kMaxTapeBytes / sizeof(*launch.tape) /
                               round_up(launch.block.size(), Launch::kMaxGang);
  launch.tape_size = has_tape_ ? std::min(tape_size_.load(), longest_tape) : 0;
  for (;;) {
    for (size_t i = 0; i < buffers_.size(); ++i) {
      fill(device, buffers_[i].source < 0 ? nullptr : &inputs[buffers_[i].source], tensors[i]);
    }
    if (launch.grid.size() == 0) break;
    if (race_check_ != RaceCheck::kNone) look_for_races(device, code, job, inputs);
    const ThreadError error = device.run_grid(code, job);
    if (!error.found) break;
    if (error.kind != ThreadError::kTapeFull || launch.tape_size == longest_tape)
      report(error, launch);
    tape_size_ = launch.tape_size = std::min(launch.tape_size * kTapeGrowth, longest_tape);
  }
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i].output >= 0) fill(device, &tensors[i], outputs[buffers_[i].output]);
  }
}

void Launcher::look_for_races(Device& device, const void* code, LaunchJob job,
                              const Tensors& inputs) const {
  // Indices that come from no array follow from the launch and the integer arguments.
  std::string call;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool is_integer = inputs[i].dtype == DType::kInt64 || inputs[i].dtype == DType::kBool;
    if (is_integer && (inputs_[i].like < 0 || static_cast<int64_t>(i) == sizes_input_)) {
      call.append(static_cast<const char*>(inputs[i].data), inputs[i].bytes());
    }
  }
  const size_t hash = std::hash<std::string>()(call);
  std::atomic<size_t>& sampled = sampled_calls_[hash % sampled_calls_.size()];
  if (race_check_ == RaceCheck::kSample && sampled == hash) return;

  job.launch.race_check = race_check_, job.is_serial = true;
  const ThreadError error = device.run_grid(code, job);
  if (error.found) report(error, job.launch);
  sampled = hash;
}

// A site's text has "{index}" where the index belongs.
void Launcher::report(const ThreadError& error, const Launch& launch) const {
  const auto said_of = [&](const ThreadError::Access& access) {
    constexpr std::string_view kGap = "{index}";
    std::string text = sites_.at(access.site);
    const size_t gap = text.rfind(kGap);
    return gap == text.npos ? text : text.replace(gap, kGap.size(), std::to_string(error.index));
  };
  const auto with_thread = [&](const ThreadError::Access& access) {
    std::ostringstream text;
    text << said_of(access) << " in thread " << launch.block.place(access.thread) << " of block "
         << launch.grid.place(access.block);
    return text.str();
  };
  switch (error.kind) {
    case ThreadError::kOverrun:
      if (error.size == 0) reject(said_of(error.access), ", but that pointer is null or empty");
      reject(said_of(error.access), ", which is out of range [0, ", error.size, ")");
    case ThreadError::kTapeFull:
      reject("the tapes of one block would take more than ", LaunchJob::kMaxTapeBytes >> 30,
             " GiB. Use smaller blocks, or several calls, or keep what a long loop changes in "
             "variables and not in global memory");
    case ThreadError::kRace:
      reject("a race: ", with_thread(error.earlier), ", and ", with_thread(error.access),
             ", with no barrier between them",
             launch.race_check != RaceCheck::kNone
                 ? ". Its gradient would be wrong. To take it all the same, pass "
                   "check_races=False to gs.cuda_kernel"
                 : "");
    default:
      reject(said_of(error.access));
  }
}

}  // namespace gs
