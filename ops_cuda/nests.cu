// Loads and launches the compiled loops of users' kernels.
#include "cuda_device.h"
#include "launch.cuh"

namespace gs::cuda {
namespace {

// The fewest steps of one thread that repay its share in merging a fold.
constexpr int64_t kMinSteps = 4;

int64_t count_blocks(const NestSize& size, int64_t segments, int64_t team_size) {
  const int64_t teams = Frame::kThreads / team_size;
  if (size.tile_items == 0) return ceil_div(Shape{size.items, segments}.size(), teams);
  return size.items / size.tile_items * ceil_div(size.tile_items, teams) * segments;
}

}  // namespace

std::string CudaDevice::target() const {
#ifdef __CUDACC__
  return "sm_" + std::to_string(card_.capability);
#else
  return "emulator";
#endif
}

Device::Symbols CudaDevice::load(const std::string& path) {
  // Code from too new an NVRTC may be refused at any of the three steps.
  const auto explaining = [](const auto& step) {
    try {
      step();
    } catch (const Unavailable& error) {
      throw Unavailable("the driver, which runs CUDA " + driver_version() +
                        ", cannot load a compiled kernel (" + error.what() +
                        "). Use an NVRTC no newer than the driver");
    }
  };
  Handle library;
  explaining([&] {
    driver().load_library.checked<Unavailable>(&library, path.c_str(), nullptr, nullptr, 0, nullptr,
                                               nullptr, 0);
  });
  return [library, explaining](const std::string& name) -> const void* {
    Handle kernel, in_this_context;
    explaining([&] {
      driver().find_kernel.checked<Unavailable>(&kernel, library, name.c_str());
      driver().load_kernel.checked<Unavailable>(&in_this_context, kernel);
    });
    return kernel;
  };
}

// If there are too few items to fill the card, teams share each one's loop, and then segments do.
NestCut CudaDevice::cut(const NestSize& size) const {
  const int64_t enough = card_.enough_threads() / std::max<int64_t>(size.items, 1);
  int64_t team_size = size.team_steps;  // A team reads neighbouring memory.
  if (size.lanes == NestSize::Lanes::kGrid) {
    // Teams would part the threads that read neighbouring memory, unless all read from tiles.
    // Even then segments come first, so that a tile serves as many items as it can.
    const int64_t lacking = enough / std::max<int64_t>(size.sweep / Frame::kThreads, 1);
    const int64_t wanted = size.tile_items   ? std::max(lacking, Frame::kThreads / size.tile_items)
                           : size.folded > 0 ? 1
                                             : enough;
    team_size = std::min(wanted, size.team_steps / kMinSteps);
  }
  team_size = power_of_two_from(std::min<int64_t>(team_size, kWarp));

  const int64_t sharers = size.lanes == NestSize::Lanes::kInner ? 1 : team_size;
  const int64_t least_steps = size.tile_items ? Frame::kThreads : sharers * kMinSteps;
  const int64_t segments = std::min(enough / team_size, size.sweep / least_steps);
  return {std::max<int64_t>(segments, 1), 0, team_size};
}

void CudaDevice::run_nest(const void* code, Frame& frame, const NestSize& size) {
  const unsigned blocks = grid_for(count_blocks(size, frame.segments, frame.team_size));
  void* arguments[] = {&frame};
  driver().launch.checked(code, blocks, 1, 1, Frame::kThreads, 1, 1, 0, stream_.handle, arguments,
                          nullptr);
}

}  // namespace gs::cuda
