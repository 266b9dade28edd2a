// A user's kernel: a graph of primitives, which runs as native code that is compiled on demand.
#pragma once

#include <memory>
#include <string>

#include "core/program.h"

namespace gs {

// The compiler is written in Python, and offers itself when the package is imported. It reads the
// graph, which may come from any model file, and throws InvalidArgument unless that is sound.
struct Compiler {
  struct Code {
    std::string plan, path;
  };

  std::function<Shapes(const std::string& graph, const std::vector<std::optional<Shape>>& inputs)>
      output_shapes;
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
  static Shapes output_shapes(const std::string& graph,
                              const std::vector<std::optional<Shape>>& inputs, size_t count);

  // The program for these inputs, and their lengths. It gives the shape (0,) to an output that is
  // not `wanted`.
  std::pair<const Program&, Program::Lengths> prepare(Device& device,
                                                      const std::vector<Tensor>& inputs,
                                                      const std::vector<bool>& wanted) const;

 private:
  struct Programs;
  Programs* programs_;
};

}  // namespace gs
