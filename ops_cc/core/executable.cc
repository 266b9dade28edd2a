#include "core/executable.h"

#include "core/launcher.h"
#include "core/nests.h"

namespace gs {

std::unique_ptr<Executable> Executable::from_plan(const std::string& text) {
  const Plan plan(text);
  if (plan.header()["kind"].choice<Kind>({"nests", "launch"}) == Kind::kNests) {
    return std::make_unique<Nests>(plan);
  }
  return std::make_unique<Launcher>(plan);
}

}  // namespace gs
