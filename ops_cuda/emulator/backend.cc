// Loading this offers the emulated GPU as backends of the host, so that every test of the CPU
// kernels can run on it too.
#include "emulator/emulator.h"
#include "gpu.h"

namespace gs::emulator {
namespace {

bool add_backend(const char* name, bool backward) {
  cpu::add_backend({name, true, [backward](cpu::Host host) {
                      reversed = backward;
                      return cuda::place(std::move(host), nullptr, allocate);
                    }});
  return true;
}

const bool added = add_backend("emulator", false) && add_backend("emulator-reversed", true);

}  // namespace
}  // namespace gs::emulator
