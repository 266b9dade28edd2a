#include "core/folder.h"

#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <set>

#include "core/error.h"

// The kind of machine, and a hash of the version and of the headers that compiled code relies on.
#ifndef GS_BUILD
#define GS_BUILD "unknown"
#endif

namespace gs {
namespace {

namespace fs = std::filesystem;

// 64-bit FNV-1a, which guards against accidents. Whoever may write to the folder may run any code.
std::string hash_of(std::initializer_list<std::string_view> parts) {
  uint64_t hash = 0xcbf29ce484222325;
  const auto mix = [&](uint64_t value) { hash = (hash ^ value) * 0x100000001b3; };
  for (std::string_view part : parts) {
    mix(part.size());
    for (unsigned char byte : part) mix(byte);
  }
  std::ostringstream text;
  text << std::hex << std::setw(16) << std::setfill('0') << hash;
  return text.str();
}

std::string content_of(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

// Sorted, and empty if it is no folder.
std::set<fs::path> listing(const fs::path& folder) {
  std::error_code ignored;
  return {fs::directory_iterator(folder, ignored), fs::directory_iterator()};
}

}  // namespace

std::string KernelFolder::name_of(const std::string& graph, const std::string& target,
                                  const std::string& plan, const std::string& code) {
  const std::string checksum = hash_of({GS_BUILD, graph, target, plan, code});
  return GS_BUILD "/" + hash_of({graph}) + "/" + target + "-" + checksum;
}

KernelFolder::KernelFolder(const std::string& graph) {
  const char* const setting = std::getenv("GRADSMITH_KERNELS");
  if (!setting || !*setting) return;
  root_ = fs::absolute(setting);
  for (const fs::path& path : listing(root_ / GS_BUILD / hash_of({graph}))) {
    if (path.extension() != ".plan") continue;
    const std::string stem = path.stem(), target = stem.substr(0, stem.rfind('-'));
    const std::string plan = content_of(path), code = fs::path(path).replace_extension(".code");
    if (fs::path(name_of(graph, target, plan, content_of(code))).filename() == stem) {
      entries.push_back({target, code, Executable::from_plan(plan)});
    } else {
      damaged_ = code;
    }
  }
}

std::string KernelFolder::explain_miss(const std::string& target, const OpenShapes& inputs) const {
  std::set<std::string> targets;
  for (const Entry& entry : entries) targets.insert(entry.target);

  std::ostringstream text;
  if (is_named()) text << "GRADSMITH_KERNELS names " << root_.string() << ", which ";
  if (!is_named()) {
    text << "a kernel runs only in a process that has imported gradsmith, or from a folder of "
            "compiled kernels that GRADSMITH_KERNELS names";
  } else if (!damaged_.empty()) {
    text << "has a damaged or unreadable copy of this kernel, " << damaged_;
  } else if (listing(root_).empty()) {
    text << "is empty, or is no folder that can be read";
  } else if (listing(root_ / GS_BUILD).empty()) {
    text << "has nothing for this version of Gradsmith and kind of machine (" GS_BUILD ")";
  } else if (targets.empty()) {
    text << "lacks this kernel";
  } else if (!target.empty() && !targets.count(target)) {
    text << "lacks this kernel for " << target << ", and has it only for";
    for (const std::string& other : targets) text << " " << other;
  } else {
    text << "lacks this kernel for inputs of the shapes";
    for (const auto& shape : inputs) text << " " << shape.value_or(Shape{kUnknown});
  }
  text << ". Run: python -m gradsmith compile MODEL --out ";
  text << (is_named() ? root_.string() : "FOLDER");
  if (!target.empty()) text << (target.rfind("sm_", 0) == 0 ? " --arch " : " --isa ") << target;
  return text.str();
}

}  // namespace gs
