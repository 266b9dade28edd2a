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

Launcher::Launcher(const Plan& plan, bool checks_races) : checks_races_(checks_races) {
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
  scatters_ = header["scatters"].flag();
  local_bytes_ = header["local_bytes"].integer(0, INT32_MAX);
  if (header.has("decided_by")) {
    decided_by_.emplace();
    for (const auto& input : header["decided_by"].list(count))
      decided_by_->push_back(input.index(count));
  }
  if (const auto check = plan.sequel(); check && !checks_races) {
    race_check_ = std::make_unique<Launcher>(*check, /*checks_races=*/true);
  }
}

void Launcher::load(Device& device, const std::string& code_path) {
  find_entries(device, device.load(code_path));
}

void Launcher::find_entries(Device& device, const Device::Symbols& find) {
  const std::string prefix = checks_races_ ? "check_" : "";
  narrow_code_ = find(prefix + device.entry_for(Launch::kNarrowBlock));
  wide_code_ = find(prefix + device.entry_for(kMaxBlockThreads));
  if (race_check_) race_check_->find_entries(device, find);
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

  LaunchJob job{{}, has_barriers_, has_loops_, is_serial_, checks_races_, local_bytes_, {}};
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
  if (race_check_) race_check_->look_for_races(device, inputs);
  const LaunchJob job = job_for(device, inputs[sizes_input_]);

  std::vector<int> reusable(outputs_.size(), Outputs::kNoInput);
  for (const Buffer& buffer : buffers_) {
    // A launch that is repeated needs its inputs again.
    if (buffer.output >= 0 && !has_tape_) reusable[buffer.output] = buffer.source;
  }
  Tensors outputs;
  for (const auto& [dtype, is_wanted] : outputs_) {
    const int i = outputs.size();
    const Shape shape = is_wanted ? inputs[output_likes_[i]].shape : Shape{0};
    outputs.push_back(results.allocate(i, shape, reusable[i]));
    if (outputs[i].dtype != dtype) reject("output ", i, " has the wrong type");
  }
  run_job(device, job, inputs, outputs);
}

ThreadError Launcher::run_job(Device& device, LaunchJob job, const Tensors& inputs,
                              const Tensors& outputs) const {
  Launch& launch = job.launch;
  const void* const code = launch.block.size() <= Launch::kNarrowBlock ? narrow_code_ : wide_code_;
  Tensors tensors;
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
    const ThreadError error = device.run_grid(code, job);
    if (!error.found) break;
    if (error.kind == ThreadError::kRace) return error;
    if (error.kind != ThreadError::kTapeFull || launch.tape_size == longest_tape) report(error);
    tape_size_ = launch.tape_size = std::min(launch.tape_size * kTapeGrowth, longest_tape);
  }
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i].output >= 0) fill(device, &tensors[i], outputs[buffers_[i].output]);
  }
  return {};
}

std::string Launcher::deciding_numbers(Device& device, const Launch& launch,
                                       const Tensors& inputs) const {
  if (!decided_by_) return "";
  std::ostringstream numbers;
  numbers << launch.grid << launch.block << launch.shared_bytes;
  for (const int64_t input : *decided_by_) {
    std::string bytes(inputs[input].bytes(), 0);
    device.read(inputs[input].data, bytes.size(), bytes.data());
    numbers << ' ' << bytes;
  }
  return numbers.str();
}

void Launcher::look_for_races(Device& device, const Tensors& inputs) const {
  check(inputs);
  LaunchJob job = job_for(device, inputs[sizes_input_]);
  Launch& launch = job.launch;
  const std::string numbers = deciding_numbers(device, launch, inputs);
  const size_t hash = std::hash<std::string>()(numbers);
  std::atomic<size_t>& clean = clean_calls_[hash % clean_calls_.size()];
  if (!numbers.empty() && clean == hash) return;
  if (!run_job(device, job, inputs, {}).found) return clean.store(hash);

  // Stores that agree in this call need not in the next, so that verdict is not kept.
  launch.compares_stores = true;
  const ThreadError race = run_job(device, job, inputs, {});
  if (!race.found) return;

  launch.half_of_race = race.touch;
  const ThreadError partner = run_job(device, job, inputs, {});
  const auto text_of_half = [&](const ThreadError& half) {
    std::ostringstream text;
    text << text_of_site(half) << " in thread " << launch.block.place(half.touch.thread)
         << " of block " << launch.grid.place(half.touch.block);
    return text.str();
  };
  reject("a race: ", partner.found ? text_of_half(partner) : "another thread comes there", ", and ",
         text_of_half(race),
         ", with no barrier between them. Its gradient would be wrong. "
         "To take that all the same, pass check_races=False to gs.cuda_kernel");
}

// A site's text has "{index}" where the index belongs.
std::string Launcher::text_of_site(const ThreadError& error) const {
  constexpr std::string_view kGap = "{index}";
  std::string text = sites_.at(error.site);
  const size_t gap = text.rfind(kGap);
  return gap == text.npos ? text : text.replace(gap, kGap.size(), std::to_string(error.index));
}

void Launcher::report(const ThreadError& error) const {
  switch (error.kind) {
    case ThreadError::kOverrun:
      if (error.size == 0) reject(text_of_site(error), ", but that pointer is null or empty");
      reject(text_of_site(error), ", which is out of range [0, ", error.size, ")");
    case ThreadError::kTapeFull:
      reject("the tapes of one block would take more than ", LaunchJob::kMaxTapeBytes >> 30,
             " GiB. Use smaller blocks, or several calls, or keep what a long loop changes in "
             "variables and not in global memory");
    default:
      reject(text_of_site(error));
  }
}

}  // namespace gs
