// Where a call runs. If its tensors lie on a GPU that cannot do the work, the host stands in: it
// copies them over and back, and says why on the first such call.
#pragma once

#include <map>

#include "core/kernel.h"
#include "core/op.h"

namespace gs {

// Copies between the host and a GPU, in the order of the call's stream.
class Transfers {
 public:
  virtual ~Transfers() = default;

  virtual void download(const void* from, int64_t bytes, void* to) = 0;
  virtual void upload(const void* from, int64_t bytes, void* to) = 0;
  virtual void wait() = 0;
};

class Trials;

class Placement {
 public:
  struct Gpu {
    // Null if there is an obstacle.
    std::unique_ptr<Device> device;
    std::string obstacle;
    std::unique_ptr<Transfers> transfers;
    // Whether results must repeat bit for bit, which those of atomic sums do not.
    bool is_deterministic;
    // Null if the card is to be trusted without any.
    Trials* trials = nullptr;
  };

  explicit Placement(std::unique_ptr<Device> host, std::optional<Gpu> gpu = std::nullopt)
      : host_(std::move(host)), gpu_(std::move(gpu)) {}

  void run(const Op& op, const Attributes& attributes, Tensors inputs, Outputs& outputs);
  void run(const UserKernel& kernel, const Tensors& inputs, int output_count, Outputs& outputs);

 private:
  using Work = std::function<void(const Tensors& inputs, Outputs& outputs)>;
  // Why the GPU cannot be used, or nothing.
  std::string obstacle();
  void stand_in(const std::string& reason, Tensors inputs, Outputs& outputs, const Work& work);

  std::unique_ptr<Device> host_;
  std::optional<Gpu> gpu_;
};

// How many calls the host has taken over from a GPU so far, by reason.
std::map<std::string, int64_t> fallbacks();

}  // namespace gs
