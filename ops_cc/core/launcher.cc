#include "core/launcher.h"

#include "core/error.h"
#include "core/plan.h"

namespace gs {
namespace {

constexpr std::string_view kOpening = "launch ";
constexpr int64_t kTapeGrowth = 8;
// CUDA's own limits. No GPU has as much shared memory for a block as the last allows.
constexpr int64_t kMaxGridSide = 0x7fffffff, kMaxBlockThreads = 1024, kMaxBlockDepth = 64;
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
  device.fill(out.data, source ? source->data : nullptr, out.size() * size_of(out.dtype));
}

}  // namespace

bool Launcher::understands(const std::string& plan) { return plan.rfind(kOpening, 0) == 0; }

Launcher::Launcher(Device& device, const std::string& plan, const std::string& code_path) {
  PlanReader reader(plan.substr(kOpening.size()));
  const auto read_port = [&] { return Port{reader.next<DType>(), reader.next()}; };
  inputs_ = reader.list(read_port);
  sizes_input_ = reader.next();
  for (bool& is_flat : is_flat_) is_flat = reader.next<bool>();
  outputs_ = reader.list(read_port);
  buffers_ = reader.list([&] {
    return Buffer{reader.next<DType>(), reader.next(), reader.next(), reader.next(),
                  reader.next<Use>()};
  });
  shared_ = reader.list([&] { return SharedArray{reader.next(), reader.next(), reader.next()}; });
  for (bool* fact : {&has_tape_, &has_barriers_, &has_loops_, &is_serial_}) {
    *fact = reader.next<bool>();
  }
  sites_ = reader.remaining_lines();
  if (buffers_.size() > Launch::kMaxBuffers) {
    reject("a derivative may use at most ", Launch::kMaxBuffers, " tensors");
  }
  code_ = device.load(code_path)("kernel");
}

void Launcher::check(const std::vector<Tensor>& inputs) const {
  if (inputs.size() != inputs_.size()) reject("the loops take ", inputs_.size(), " inputs");
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [dtype, like] = inputs_[i];
    const Shape& shape = inputs[i].shape;
    if (inputs[i].dtype != dtype) reject("input ", i, " has the wrong type");
    if (like < 0 && shape.size() != 1) reject("argument ", i, " must be one number, not ", shape);
    if (like >= 0 && shape != inputs[like].shape) {
      reject("an upstream gradient has the shape ", shape, ", not ", inputs[like].shape);
    }
  }
}

LaunchJob Launcher::job_for(Device& device, const Tensor& sizes) const {
  int64_t given[7];
  if (sizes.size() != 7) reject("a launch has 7 sizes, not ", sizes.shape);
  device.read(sizes.data, sizeof(given), given);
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

  LaunchJob job{{}, has_barriers_, has_loops_, is_serial_, {}};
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

void Launcher::run(Device& device, const std::vector<Tensor>& inputs,
                   const Allocator& allocate_output) const {
  check(inputs);
  LaunchJob job = job_for(device, inputs[sizes_input_]);
  Launch& launch = job.launch;

  std::vector<int> reusable(outputs_.size(), -1);
  for (const Buffer& buffer : buffers_) {
    // A launch that is repeated needs its inputs again.
    if (buffer.output >= 0 && !has_tape_) reusable[buffer.output] = buffer.source;
  }
  std::vector<Tensor> outputs, tensors;
  for (const auto& [dtype, like] : outputs_) {
    const int i = outputs.size();
    outputs.push_back(allocate_output(i, like < 0 ? Shape{0} : inputs[like].shape, reusable[i]));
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

  for (launch.tape_size = has_tape_ ? tape_size_.load() : 0;; tape_size_ = launch.tape_size) {
    for (size_t i = 0; i < buffers_.size(); ++i) {
      fill(device, buffers_[i].source < 0 ? nullptr : &inputs[buffers_[i].source], tensors[i]);
    }
    const Mishap mishap = launch.grid.size() > 0 ? device.run_grid(code_, job) : Mishap{};
    if (!mishap.found) break;
    if (mishap.kind != Mishap::kTapeFull || launch.tape_size == kMaxTapeSize)
      report(mishap, launch);
    launch.tape_size = std::min(launch.tape_size * kTapeGrowth, kMaxTapeSize);
  }
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i].output >= 0) fill(device, &tensors[i], outputs[buffers_[i].output]);
  }
}

// A site's text has "{index}" where the index belongs.
void Launcher::report(const Mishap& mishap, const Launch& launch) const {
  const auto said_of = [&](const Mishap::Access& access) {
    constexpr std::string_view kGap = "{index}";
    std::string text = sites_.at(access.site);
    const size_t gap = text.rfind(kGap);
    return gap == text.npos ? text : text.replace(gap, kGap.size(), std::to_string(mishap.index));
  };
  const auto with_thread = [&](const Mishap::Access& access) {
    std::ostringstream text;
    text << said_of(access) << " in thread " << launch.block.place(access.thread) << " of block "
         << launch.grid.place(access.block);
    return text.str();
  };
  switch (mishap.kind) {
    case Mishap::kOverrun:
      if (mishap.size == 0) reject(said_of(mishap.access), ", but that pointer is null or empty");
      reject(said_of(mishap.access), ", which is out of range [0, ", mishap.size, ")");
    case Mishap::kTapeFull:
      reject("a thread would have to keep more than ", kMaxTapeSize,
             " values on its tape. Give each thread fewer turns of its loops: use more threads, or "
             "several calls");
    case Mishap::kRace:
      reject("a race: ", with_thread(mishap.earlier), ", and ", with_thread(mishap.access),
             ", with no barrier between them");
    default:
      reject(said_of(mishap.access));
  }
}

}  // namespace gs
