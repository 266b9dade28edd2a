// Loads the compiled loops of users' kernels, and shares them among the threads.
#include <dlfcn.h>

#include <cmath>

#include "core/error.h"
#include "cpu/device.h"

namespace gs::cpu {
namespace {

// In the compiler's unit of cost, which is about one operation on one value.
constexpr double kTaskCost = 1 << 19;
// What a task should do in each step of a loop, to hide the wait for the step before and to read
// long stretches of memory.
constexpr double kStepCost = 1 << 14;
// The work that repays one element of a segment's copy. A scatter's is cleared, and misses the
// cache.
constexpr double kFoldCost = 24, kScatterCost = 500;
// Segments are cut until there are this many tasks, and their copies stay below this many elements.
constexpr double kEnoughTasks = 64, kFewTasks = 4, kMaxCopiedElements = 1 << 23;
// A multiple of every vector's lanes.
constexpr int64_t kLaneUnit = kVectorBytes / sizeof(float);

// From one step of a loop to the next the threads stay awake, so less work repays them.
double task_cost_of(const NestSize& size) { return size.is_step ? kTaskCost / 4 : kTaskCost; }

int64_t item_unit(const NestSize& size) {
  return size.lanes == NestSize::Lanes::kGrid ? kLaneUnit : 1;
}

}  // namespace

std::string CpuDevice::target() const { return variant_.name; }

Device::Symbols CpuDevice::load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw Unavailable(std::string("cannot load a compiled kernel: ") + dlerror());
  return [library](const std::string& name) -> const void* {
    const void* symbol = dlsym(library, name.c_str());
    if (!symbol) throw std::logic_error("a compiled kernel lacks " + name);
    return symbol;
  };
}

// The cut depends on the shape alone, so results do not depend on the number of threads.
NestCut CpuDevice::cut(const NestSize& size) const {
  const double cost = size.step_cost * size.items * size.sweep;
  const double units = std::max<int64_t>(1, ceil_div(size.items, item_unit(size)));
  double segments = std::min(cost / task_cost_of(size), kEnoughTasks) / units;
  segments = std::min<double>(
      segments, std::max<double>(kFewTasks / units, size.sweep / size.min_segment_length));
  if (size.max_segment_length > 0) {
    segments = std::max<double>(segments, size.sweep / size.max_segment_length);
  }
  if (const double copied = size.folded + size.scattered; copied > 0) {
    // One thread merges the copies, and in a step the others have nothing to do meanwhile.
    const double scatter_cost = size.is_step ? 2 * kScatterCost : kScatterCost;
    segments = std::min({segments, cost / (kFoldCost * size.folded + scatter_cost * size.scattered),
                         std::max(2.0, kMaxCopiedElements / copied)});
  }
  // A power of two shares out evenly among the usual numbers of threads.
  segments = std::exp2(std::round(std::log2(std::max(segments, 1.0))));
  const int64_t sweep = std::max<int64_t>(size.sweep, 1);
  int64_t length = ceil_div(sweep, std::clamp<double>(segments, 1, sweep));
  if (size.lanes == NestSize::Lanes::kSweep) length = round_up(length, kLaneUnit);
  return {ceil_div(sweep, length), length, 1};
}

void CpuDevice::run_nest(const void* code, Frame& frame, const NestSize& size) {
  frame.watch = &interruption_;
  const auto nest = reinterpret_cast<CpuNest>(code);
  const double item_cost = size.step_cost * std::min(frame.segment_length, size.sweep + 1);
  const double task_cost = task_cost_of(size);
  if (frame.segments == 1 && item_cost * size.items < 2 * task_cost)
    return nest(frame, 0, size.items, 0);
  double wanted = task_cost / item_cost;
  // Each thread's share of the states should stay in its cache, and no other should take it over.
  if (size.is_step) wanted = std::max<double>(wanted, ceil_div(size.items, crew_.size()));
  if (size.repeats > 0) {
    const double share = ceil_div(size.items, crew_.size());
    wanted = std::max(wanted, std::min(kStepCost * size.repeats / item_cost, share));
  }
  const int64_t items = round_up(std::clamp<double>(wanted, 1, size.items), item_unit(size));
  const int64_t ranges = ceil_div(size.items, items);
  const int64_t per_task = task_cost / (item_cost * std::min(items, size.items));
  for_ranges(frame.segments * ranges, per_task, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % ranges * items;
      nest(frame, first, std::min(size.items, first + items), task / ranges);
    }
  });
}

}  // namespace gs::cpu
