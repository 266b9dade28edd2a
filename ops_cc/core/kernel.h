// A user's kernel: a graph of primitives or the loops of CUDA source, both called its graph here.
// It runs as native code that is compiled on demand.
#pragma once

#include <memory>
#include <string>

#include "core/launcher.h"
#include "core/program.h"

namespace gs {

// Each is missing where not even the rank is known.
using OpenShapes = std::vector<std::optional<Shape>>;

// The compiler is written in Python, and offers itself when the package is imported. It reads the
// graph, which may come from any model file, and throws InvalidArgument unless that is sound.
struct Compiler {
  struct Code {
    std::string plan, path;
  };

  std::function<OpenShapes(const std::string& graph, const OpenShapes& inputs)> output_shapes;
  std::function<Code(const std::string& graph, const std::vector<Tensor>& inputs,
                     const std::vector<bool>& wanted, const std::string& target)>
      compile;
};

void set_compiler(std::shared_ptr<const Compiler> compiler);
// Null if there is none.
std::shared_ptr<const Compiler> current_compiler();

class UserKernel {
 public:
  // Equal graphs share their programs.
  explicit UserKernel(const std::string& graph);

  // Rejects a graph that does not have `count` outputs.
  static OpenShapes output_shapes(const std::string& graph, const OpenShapes& inputs, size_t count);

  // Finds the code for these inputs, and gives what runs it on them. An output that is not `wanted`
  // gets the shape (0,).
  using Run = std::function<void(const Launcher::Allocator& allocate_output)>;
  Run prepare(Device& device, const std::vector<Tensor>& inputs,
              const std::vector<bool>& wanted) const;

 private:
  struct Programs;
  Programs* programs_;
};

}  // namespace gs
