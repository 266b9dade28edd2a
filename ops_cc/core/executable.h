// What a user's kernel of either kind is compiled to: native code, and the plan for running it.
#pragma once

#include "core/device.h"
#include "core/outputs.h"

namespace gs {

// Each is missing where not even the rank is known.
using OpenShapes = std::vector<std::optional<Shape>>;

class Executable {
 public:
  // An output that is not wanted is not computed, and has the shape (0,).
  struct Output {
    DType dtype;
    bool is_wanted;
  };

  enum class Kind { kNests, kLaunch };

  // Rejects a plan that is not sound.
  static std::unique_ptr<Executable> from_plan(const std::string& plan);

  virtual ~Executable() = default;

  virtual Kind kind() const = 0;
  const std::vector<Output>& outputs() const { return outputs_; }
  // Whether several of its threads may add real numbers to one place.
  bool scatters() const { return scatters_; }

  // Nothing, if it is not the code for such inputs. A length may be kUnknown.
  virtual std::optional<OpenShapes> output_shapes(const OpenShapes& inputs) const = 0;
  virtual bool takes(const Tensors& inputs) const = 0;

  // Only `run` needs this first.
  virtual void load(Device& device, const std::string& code_path) = 0;
  virtual void run(Device& device, const Tensors& inputs, Outputs& results) const = 0;

 protected:
  std::vector<Output> outputs_;
  bool scatters_ = false;
};

}  // namespace gs
