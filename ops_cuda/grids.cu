// Launches the compiled code of users' CUDA kernels.
#include "cuda_device.h"
#include "launch.cuh"

namespace gs::cuda {
namespace {

// Tapes and large local arrays may take one part in so many of the card's memory.
constexpr int64_t kMemoryShare = 16;
// A block gets more shared memory than this only by asking, with this CUfunction_attribute.
constexpr int64_t kPlainSharedBytes = 48 * 1024;
constexpr int kMaxDynamicSharedBytes = 8;

}  // namespace

ThreadError CudaDevice::run_grid(const void* code, const LaunchJob& job) {
  Launch launch = job.launch;
  if (launch.shared_size > card_.max_shared_bytes) {
    if (job.checks_races) {
      throw Unavailable("a kernel's check for races needs more shared memory than the " +
                        card_.name +
                        " has. To do without it, pass check_races=False to gs.cuda_kernel");
    }
    reject("a block needs ", launch.shared_size, " bytes of shared memory, and the ", card_.name,
           " has ", card_.max_shared_bytes);
  }
  if (launch.shared_size > kPlainSharedBytes) {
    driver().set_kernel_attribute.checked(kMaxDynamicSharedBytes, card_.max_shared_bytes, code,
                                          card_.ordinal);
  }

  // Threads that need memory of their own are only as many as can run at once, or as it suffices
  // for.
  const int64_t threads = launch.block.size(), tape_bytes = launch.tape_size * sizeof(*launch.tape);
  int64_t blocks = job.is_serial ? 1 : grid_for(launch.grid.size());
  std::shared_ptr<void> memory;
  if (const int64_t bytes = threads * (tape_bytes + job.local_bytes)) {
    const int64_t affordable = std::max<int64_t>(card_.memory_bytes / kMemoryShare / bytes, 1);
    blocks = std::min({blocks, affordable, ceil_div(2 * card_.enough_threads(), threads)});
    while (!memory) {
      try {
        memory = allocate(blocks * bytes);
      } catch (const std::bad_alloc&) {
        if (blocks == 1) throw;
        blocks = ceil_div(blocks, 4);
      }
    }
  }
  const auto error = allocate(sizeof(ThreadError));
  fill(error.get(), nullptr, sizeof(ThreadError));
  launch.tape = static_cast<long long*>(memory.get());
  launch.locals = static_cast<char*>(memory.get()) + blocks * threads * tape_bytes;
  launch.error = static_cast<ThreadError*>(error.get());

  void* arguments[] = {&launch};
  driver().launch.checked(code, blocks, 1, 1, launch.block.x, launch.block.y, launch.block.z,
                          launch.shared_size, stream_.handle, arguments, nullptr);
  ThreadError found;
  read(error.get(), sizeof(found), &found);
  return found;
}

}  // namespace gs::cuda
