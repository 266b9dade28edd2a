#include "emulator/mock.h"

#include <map>
#include <mutex>
#include <utility>

namespace gs::emulator {
namespace {

std::mutex log_mutex;
std::string lines;

}  // namespace

Mock mock;

void log(const char* event, int64_t amount) {
  if (!mock.keeps_log) return;
  const std::lock_guard lock(log_mutex);
  lines += std::string(event) + " " + std::to_string(amount) + "\n";
}

}  // namespace gs::emulator

bool gs_emulator_set(const char* name, int64_t value) {
  using namespace gs::emulator;
#define GS_SETTING(field) \
  {                       \
    #field, &Mock::field  \
  }
  static const std::map<std::string, int64_t Mock::*> kSettings{
      GS_SETTING(multiprocessors), GS_SETTING(max_blocks),     GS_SETTING(memory_bytes),
      GS_SETTING(max_allocation),  GS_SETTING(driver_version), GS_SETTING(probe_status),
      GS_SETTING(load_status),     GS_SETTING(blas_status),    GS_SETTING(has_blas),
      GS_SETTING(runs_kernels),    GS_SETTING(keeps_log),      GS_SETTING(blas_error),
      GS_SETTING(skips_compiled)};
#undef GS_SETTING
  if (name && !kSettings.count(name)) return false;
  if (name) mock.*kSettings.at(name) = value;
  if (!name) mock = Mock{mock.ordinal};
  ++mock.ordinal;
  return true;
}

const char* gs_emulator_take_log() {
  using namespace gs::emulator;
  static std::string taken;
  const std::lock_guard lock(log_mutex);
  taken = std::exchange(lines, "");
  return taken.c_str();
}
