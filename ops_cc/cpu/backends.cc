#include "cpu/backends.h"

#include <atomic>
#include <cctype>
#include <cstdlib>
#include <deque>

#include "core/error.h"
#include "cpu/device.h"

namespace gs {
namespace baseline {
extern const cpu::Variant kVariant;
}
namespace avx2 {
extern const cpu::Variant kVariant;
}
namespace avx512 {
extern const cpu::Variant kVariant;
}
}  // namespace gs

namespace gs::cpu {
namespace {

Backend backend_of(const Variant& variant, bool runs_here) {
  const auto place = [&variant](Host host) {
    return Placement(std::make_unique<CpuDevice>(variant, std::move(host.threads)));
  };
  return {variant.name, runs_here, place, &variant};
}

std::deque<Backend>& registry() {
  static auto* const all = [] {
    auto* all = new std::deque<Backend>{backend_of(baseline::kVariant, true)};
#ifdef GS_X86_VARIANTS
    __builtin_cpu_init();
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512vl");
    all->push_back(backend_of(avx2::kVariant, avx2));
    all->push_back(backend_of(avx512::kVariant, avx512));
#endif
    return all;
  }();
  return *all;
}

const Backend& choose_default() {
  if (const char* setting = std::getenv("GRADSMITH_ISA"); setting && *setting) {
    std::string name = setting;
    for (char& letter : name) letter = std::tolower(static_cast<unsigned char>(letter));
    try {
      return find_backend(name);
    } catch (const InvalidArgument& error) {
      reject("GRADSMITH_ISA: ", error.what());
    }
  }
  return *std::find_if(registry().rbegin(), registry().rend(),
                       [](const Backend& backend) { return backend.runs_here; });
}

const Backend& default_backend() {
  static const Backend& chosen = choose_default();
  return chosen;
}

std::atomic<const Backend*>& selection() {
  static std::atomic<const Backend*> selected{&default_backend()};
  return selected;
}

}  // namespace

std::vector<const Backend*> backends() {
  std::vector<const Backend*> all;
  for (const Backend& backend : registry()) all.push_back(&backend);
  return all;
}

std::unique_ptr<Device> make_device(Threads threads) {
  return std::make_unique<CpuDevice>(*default_backend().variant, std::move(threads));
}

void add_backend(Backend backend) {
  selection();  // Settles the default first: an added backend is never chosen unasked.
  registry().push_back(std::move(backend));
}

const Backend& find_backend(const std::string& name) {
  std::string choices;
  for (const Backend& backend : registry()) {
    if (!backend.runs_here) continue;
    if (backend.name == name) return backend;
    choices += (choices.empty() ? "" : ", ") + backend.name;
  }
  reject("'", name, "' is not among the instruction sets that this CPU can run: ", choices);
}

const Backend& current_backend() { return *selection(); }

void use_backend(const std::string& name) { selection() = &find_backend(name); }

}  // namespace gs::cpu
