// A user's kernel: a graph of primitives or the loops of CUDA source, both called its graph here.
// Its executables come from a folder of compiled kernels, or else are compiled on demand.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <string>

#include "core/executable.h"

namespace gs {

// The compiler is written in Python, and offers itself when the package is imported. It reads the
// graph, which may come from any model file, and throws InvalidArgument unless that is sound.
struct Compiler {
  struct Code {
    std::string plan, path;
  };

  // A kernel of float32 tensors, and the form of work that each of its outputs stands for.
  struct Trial {
    std::string graph;
    std::vector<Shape> inputs;
    std::vector<std::string> forms;
    // By input: the sizes of a launch, which are given and not drawn.
    std::map<int, std::vector<int64_t>> sizes;
  };

  std::function<OpenShapes(const std::string& graph, const OpenShapes& inputs)> output_shapes;
  std::function<Code(const std::string& graph, const Tensors& inputs,
                     const std::vector<bool>& wanted, const std::string& target)>
      compile;
  // Computes the outputs in TensorFlow's own ops, after a failure with this cause. It does that for
  // the kernels of `accelerate`, and gives false for any other.
  std::function<bool(const std::string& graph, const Tensors& inputs, Outputs& outputs,
                     const std::string& cause)>
      run_in_stock_ops = nullptr;
  std::function<std::vector<Trial>(Executable::Kind kind)> trials = nullptr;
};

void set_compiler(std::shared_ptr<const Compiler> compiler);

// The compiler's, if there is one.
std::vector<Compiler::Trial> trial_kernels(Executable::Kind kind);

class UserKernel {
 public:
  // Equal graphs share their executables.
  explicit UserKernel(const std::string& graph);

  // Rejects a graph that does not have `count` outputs. Throws Unavailable if there is neither a
  // compiler nor a plan to tell.
  static OpenShapes output_shapes(const std::string& graph, const OpenShapes& inputs, size_t count);

  // One that takes these inputs, and computes at least the wanted outputs. It is never freed. If
  // this throws Unavailable, so does each call that needs new code for as long as `patience` lasts.
  using Clock = std::chrono::steady_clock;
  const Executable& executable_for(Device& device, const Tensors& inputs,
                                   const std::vector<bool>& wanted,
                                   Clock::duration patience = {}) const;

  // By its executable or, if none can be had, by `Compiler::run_in_stock_ops`.
  void run_on_host(Device& host, const Tensors& inputs, const std::vector<bool>& wanted,
                   Outputs& outputs) const;

 private:
  struct Loaded;
  Loaded* loaded_;
};

}  // namespace gs
