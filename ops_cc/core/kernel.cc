#include "core/kernel.h"

#include <map>
#include <mutex>
#include <unordered_map>

#include "core/error.h"
#include "core/folder.h"

namespace gs {
namespace {

// Never destroyed: TensorFlow's threads may still be running ops while the process exits.
std::shared_ptr<const Compiler>& compiler_slot() {
  static auto* const slot = new std::shared_ptr<const Compiler>;
  return *slot;
}

std::shared_ptr<const Compiler> current_compiler() { return std::atomic_load(&compiler_slot()); }

// How many outputs it computes beyond those that are wanted, or nothing if it lacks one of those.
std::optional<int> surplus(const Executable& executable, const std::vector<bool>& wanted) {
  const auto& outputs = executable.outputs();
  if (outputs.size() != wanted.size()) return std::nullopt;
  int count = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i] && !outputs[i].is_wanted) return std::nullopt;
    count += outputs[i].is_wanted && !wanted[i];
  }
  return count;
}

// What all the plans that may take these inputs agree on. Nothing else can run without a compiler.
OpenShapes shapes_from_plans(const std::string& graph, const OpenShapes& inputs, size_t count) {
  const KernelFolder folder(graph);
  std::optional<OpenShapes> agreed;
  for (const auto& entry : folder.entries) {
    if (!surplus(*entry.executable, std::vector<bool>(count, true))) continue;
    const auto shapes = entry.executable->output_shapes(inputs);
    if (!agreed) agreed = shapes;
    for (size_t i = 0; shapes && i < count; ++i) {
      auto& known = (*agreed)[i];
      const auto& other = (*shapes)[i];
      if (!known || !other || known->rank() != other->rank()) known.reset();
      for (int axis = 0; known && axis < known->rank(); ++axis) {
        if ((*known)[axis] != (*other)[axis]) (*known)[axis] = kUnknown;
      }
    }
  }
  if (!agreed) throw Unavailable(folder.explain_miss("", inputs));
  return *agreed;
}

std::unique_ptr<Executable> load_executable(const std::string& graph, Device& device,
                                            const Tensors& inputs,
                                            const std::vector<bool>& wanted) {
  const std::string target = device.target();
  KernelFolder folder(graph);
  KernelFolder::Entry* best = nullptr;
  for (auto& entry : folder.entries) {
    const auto extra = surplus(*entry.executable, wanted);
    if (entry.target != target || !extra || !entry.executable->takes(inputs)) continue;
    if (!best || extra < surplus(*best->executable, wanted)) best = &entry;
  }
  if (best) {
    best->executable->load(device, best->code_path);
    return std::move(best->executable);
  }

  const auto miss = [&] {
    OpenShapes shapes;
    for (const Tensor& input : inputs) shapes.push_back(input.shape);
    return folder.explain_miss(target, shapes);
  };
  const auto compiler = current_compiler();
  if (!compiler) throw Unavailable(miss());
  try {
    const auto [plan, path] = compiler->compile(graph, inputs, wanted, target);
    auto executable = Executable::from_plan(plan);
    if (!executable->takes(inputs))
      reject("the inputs do not have the types that the graph states");
    executable->load(device, path);
    return executable;
  } catch (const Unavailable& error) {
    if (!folder.is_named()) throw;
    throw Unavailable(miss() + "\nNor can it be compiled here: " + error.what());
  }
}

}  // namespace

void set_compiler(std::shared_ptr<const Compiler> compiler) {
  std::atomic_store(&compiler_slot(), std::move(compiler));
}

std::vector<Compiler::Trial> trial_kernels(Executable::Kind kind) {
  const auto compiler = current_compiler();
  if (!compiler || !compiler->trials) return {};
  return compiler->trials(kind);
}

struct UserKernel::Loaded {
  const std::string* graph;
  std::mutex mutex;
  // By target and wanted outputs.
  using Key = std::pair<std::string, std::vector<bool>>;
  std::map<Key, std::vector<std::unique_ptr<const Executable>>> executables;
  // By target: why the latest attempt failed, and until when that stands. While the host stands in
  // for a GPU, each call would otherwise pay for generating code that cannot be built.
  std::map<std::string, std::pair<std::string, Clock::time_point>> setbacks;
};

UserKernel::UserKernel(const std::string& graph) {
  static auto* const mutex = new std::mutex;
  static auto* const by_graph = new std::unordered_map<std::string, Loaded>;
  const std::lock_guard lock(*mutex);
  const auto [entry, is_new] = by_graph->try_emplace(graph);
  loaded_ = &entry->second;
  if (is_new) loaded_->graph = &entry->first;
}

OpenShapes UserKernel::output_shapes(const std::string& graph, const OpenShapes& inputs,
                                     size_t count) {
  const auto compiler = current_compiler();
  if (!compiler) return shapes_from_plans(graph, inputs, count);
  const OpenShapes shapes = compiler->output_shapes(graph, inputs);
  if (shapes.size() != count) reject("the graph has ", shapes.size(), " outputs, not ", count);
  return shapes;
}

const Executable& UserKernel::executable_for(Device& device, const Tensors& inputs,
                                             const std::vector<bool>& wanted,
                                             Clock::duration patience) const {
  const std::pair key(device.target(), wanted);
  std::unique_lock lock(loaded_->mutex);
  auto& executables = loaded_->executables[key];
  for (const auto& executable : executables) {
    if (executable->takes(inputs)) return *executable;
  }
  auto& [reason, until] = loaded_->setbacks[key.first];
  if (Clock::now() < until) throw Unavailable(reason);
  lock.unlock();  // The compiler waits for Python's lock.
  try {
    auto fresh = load_executable(*loaded_->graph, device, inputs, wanted);
    lock.lock();
    return *executables.emplace_back(std::move(fresh));
  } catch (const Unavailable& error) {
    lock.lock();
    reason = error.what();
    until = Clock::now() + patience;
    throw;
  }
}

void UserKernel::run_on_host(Device& host, const Tensors& inputs, const std::vector<bool>& wanted,
                             Outputs& outputs) const {
  const Executable* executable;
  try {
    executable = &executable_for(host, inputs, wanted);
  } catch (const Interrupted&) {
    throw;
  } catch (const std::exception& error) {
    const auto compiler = current_compiler();
    const bool has_net = compiler && compiler->run_in_stock_ops;
    if (has_net && compiler->run_in_stock_ops(*loaded_->graph, inputs, outputs, error.what()))
      return;
    throw;
  }
  host.poll();
  executable->run(host, inputs, outputs);
}

}  // namespace gs
