// A folder of compiled kernels, which `python -m gradsmith compile` writes.
//
//   <build of Gradsmith>/<hash of the graph>/<target>-<checksum>.plan
//   <build of Gradsmith>/<hash of the graph>/<target>-<checksum>.code
//
// The checksum covers the build, the graph, the target, the plan and the code. So no file runs
// that is damaged, or that was made for anything else, whatever it has been renamed to.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/executable.h"

namespace gs {

class KernelFolder {
 public:
  struct Entry {
    std::string target, code_path;
    std::unique_ptr<Executable> executable;
  };

  // The path of both files within a folder, without their suffixes.
  static std::string name_of(const std::string& graph, const std::string& target,
                             const std::string& plan, const std::string& code);

  // Reads what the folder that GRADSMITH_KERNELS names, if any, has for this graph.
  explicit KernelFolder(const std::string& graph);

  // In the order of their names.
  std::vector<Entry> entries;

  bool is_named() const { return !root_.empty(); }
  // Why it lacks the code for a call, and what to do. `target` is empty if any would do.
  std::string explain_miss(const std::string& target, const OpenShapes& inputs) const;

 private:
  std::filesystem::path root_;
  std::string damaged_;
};

}  // namespace gs
