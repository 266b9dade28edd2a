// Loading this offers the emulated CUDA engines as backends of the host, so that every test of the
// CPU kernels can run on them too.
#include "cpu/backends.h"
#include "cuda_device.h"
#include "emulator/emulator.h"

namespace gs::emulator {
namespace {

bool add_backend(const char* name, bool backward) {
  cpu::add_backend({name, true, [backward](cpu::Threads) {
                      reversed = backward;
                      return std::make_unique<cuda::CudaDevice>(nullptr, allocate);
                    }});
  return true;
}

const bool added = add_backend("emulator", false) && add_backend("emulator-reversed", true);

}  // namespace
}  // namespace gs::emulator
