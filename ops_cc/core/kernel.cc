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
  std::map<std::pair<std::string, std::vector<bool>>, std::deque<Program>> compiled;
};

UserKernel::UserKernel(const std::string& graph) {
  static auto* const mutex = new std::mutex;
  static auto* const by_graph = new std::unordered_map<std::string, Programs>;
  const std::lock_guard lock(*mutex);
  const auto [entry, is_new] = by_graph->try_emplace(graph);
  programs_ = &entry->second;
  if (is_new) programs_->graph = &entry->first;
}

Shapes UserKernel::output_shapes(const std::string& graph,
                                 const std::vector<std::optional<Shape>>& inputs, size_t count) {
  const Shapes shapes = required_compiler()->output_shapes(graph, inputs);
  if (shapes.size() != count) reject("the graph has ", shapes.size(), " outputs, not ", count);
  return shapes;
}

std::pair<const Program&, Program::Lengths> UserKernel::prepare(
    Device& device, const std::vector<Tensor>& inputs, const std::vector<bool>& wanted) const {
  const std::pair key(device.target(), wanted);
  std::optional<Program::Lengths> lengths;
  const auto find = [&]() -> const Program* {
    const std::lock_guard lock(programs_->mutex);
    for (const Program& program : programs_->compiled[key]) {
      if ((lengths = program.match(inputs))) return &program;
    }
    return nullptr;
  };

  const Program* program = find();
  if (!program) {
    // No lock is held here, because the compiler waits for Python's.
    const auto [plan, path] =
        required_compiler()->compile(*programs_->graph, inputs, wanted, key.first);
    Program fresh(device, plan, path);
    {
      const std::lock_guard lock(programs_->mutex);
      programs_->compiled[key].push_back(std::move(fresh));
    }
    if (!(program = find())) reject("the inputs do not have the types that the graph states");
  }
  return {*program, std::move(*lengths)};
}

}  // namespace gs
