#include "core/kernel.h"

#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "core/error.h"

namespace gs {
namespace {

// Never destroyed: TensorFlow's threads may still be running ops while the process exits.
std::shared_ptr<const Compiler>& compiler_slot() {
  static auto* const slot = new std::shared_ptr<const Compiler>;
  return *slot;
}

std::shared_ptr<const Compiler> required_compiler() {
  const auto compiler = current_compiler();
  if (!compiler) throw Unavailable("a kernel runs only in a process that has imported gradsmith");
  return compiler;
}

}  // namespace

void set_compiler(std::shared_ptr<const Compiler> compiler) {
  std::atomic_store(&compiler_slot(), std::move(compiler));
}

std::shared_ptr<const Compiler> current_compiler() { return std::atomic_load(&compiler_slot()); }

struct UserKernel::Programs {
  const std::string* graph;
  std::mutex mutex;
  // By target and wanted outputs.
  using Key = std::pair<std::string, std::vector<bool>>;
  std::map<Key, std::deque<Program>> compiled;
  std::map<Key, std::unique_ptr<const Launcher>> launchers;
};

UserKernel::UserKernel(const std::string& graph) {
  static auto* const mutex = new std::mutex;
  static auto* const by_graph = new std::unordered_map<std::string, Programs>;
  const std::lock_guard lock(*mutex);
  const auto [entry, is_new] = by_graph->try_emplace(graph);
  programs_ = &entry->second;
  if (is_new) programs_->graph = &entry->first;
}

OpenShapes UserKernel::output_shapes(const std::string& graph, const OpenShapes& inputs,
                                     size_t count) {
  const OpenShapes shapes = required_compiler()->output_shapes(graph, inputs);
  if (shapes.size() != count) reject("the graph has ", shapes.size(), " outputs, not ", count);
  return shapes;
}

UserKernel::Run UserKernel::prepare(Device& device, const std::vector<Tensor>& inputs,
                                    const std::vector<bool>& wanted) const {
  const std::pair key(device.target(), wanted);
  const auto find = [&]() -> Run {
    const std::lock_guard lock(programs_->mutex);
    if (const Launcher* launcher = programs_->launchers[key].get()) {
      return [&, launcher](const auto& allocate) { launcher->run(device, inputs, allocate); };
    }
    for (const Program& program : programs_->compiled[key]) {
      const auto lengths = program.match(inputs);
      if (!lengths) continue;
      return [&, lengths](const auto& allocate) {
        program.run(device, inputs, *lengths,
                    [&](int output, const Shape& shape) { return allocate(output, shape, -1); });
      };
    }
    return nullptr;
  };
  if (Run run = find()) return run;

  // No lock is held here, because the compiler waits for Python's.
  const auto [plan, path] =
      required_compiler()->compile(*programs_->graph, inputs, wanted, key.first);
  if (Launcher::understands(plan)) {
    auto fresh = std::make_unique<const Launcher>(device, plan, path);
    const std::lock_guard lock(programs_->mutex);
    if (auto& launcher = programs_->launchers[key]; !launcher) launcher = std::move(fresh);
  } else {
    Program fresh(device, plan, path);
    const std::lock_guard lock(programs_->mutex);
    programs_->compiled[key].push_back(std::move(fresh));
  }
  if (Run run = find()) return run;
  reject("the inputs do not have the types that the graph states");
}

}  // namespace gs
