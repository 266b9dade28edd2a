#include "core/placement.h"

#include <cstdio>
#include <mutex>

#include "core/trials.h"

namespace gs {
namespace {

constexpr char kAtomicSums[] =
    "op determinism is enabled, and on a GPU scattered sums are added in no fixed order";

struct Tally {
  std::mutex mutex;
  std::map<std::string, int64_t> by_reason;
};

// Never destroyed: TensorFlow's threads may still be running ops while the process exits.
Tally& tally() {
  static auto* const tally = new Tally;
  return *tally;
}

void count_fallback(const std::string& reason) {
  const std::lock_guard lock(tally().mutex);
  if (tally().by_reason[reason]++ > 0) return;
  std::fprintf(stderr,
               "WARNING: Gradsmith runs some ops on the CPU in place of the GPU, because %s\n",
               reason.c_str());
}

// Gives memory on the host, for results that belong on the GPU.
class StagedOutputs final : public Outputs {
 public:
  StagedOutputs(Device& host, Outputs& on_gpu) : host_(host), on_gpu_(on_gpu) {}

  bool is_read(int output) const override { return on_gpu_.is_read(output); }
  bool share(int input, int output, const Shape& shape) override {
    return on_gpu_.share(input, output, shape);
  }
  Tensor allocate(int output, const Shape& shape, int reusable) override {
    const Tensor destination = on_gpu_.allocate(output, shape, reusable);
    return pairs_.emplace_back(gs::allocate(host_, destination.dtype, shape), destination).first;
  }

  void upload(Transfers& transfers) const {
    for (const auto& [from, to] : pairs_) transfers.upload(from.data, from.bytes(), to.data);
    transfers.wait();
  }

 private:
  Device& host_;
  Outputs& on_gpu_;
  std::vector<std::pair<Tensor, Tensor>> pairs_;
};

}  // namespace

std::map<std::string, int64_t> fallbacks() {
  const std::lock_guard lock(tally().mutex);
  return tally().by_reason;
}

std::string Placement::obstacle() {
  return gpu_->device && gpu_->trials ? gpu_->trials->of_engines(*host_, *gpu_) : gpu_->obstacle;
}

void Placement::stand_in(const std::string& reason, Tensors inputs, Outputs& outputs,
                         const Work& work) {
  count_fallback(reason);
  const Tensors originals = inputs;
  for (Tensor& input : inputs) {
    if (!input.is_on_host) input = allocate(*host_, input.dtype, input.shape);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (originals[i].is_on_host) continue;
    gpu_->transfers->download(originals[i].data, inputs[i].bytes(), inputs[i].data);
  }
  gpu_->transfers->wait();
  StagedOutputs staged(*host_, outputs);
  work(inputs, staged);
  staged.upload(*gpu_->transfers);
}

void Placement::run(const Op& op, const Attributes& attributes, Tensors inputs, Outputs& outputs) {
  if (!gpu_) return op.run(*host_, attributes, std::move(inputs), outputs);
  std::string reason = obstacle();
  if (reason.empty() && gpu_->is_deterministic && op.scatters) reason = kAtomicSums;
  if (reason.empty()) return op.run(*gpu_->device, attributes, std::move(inputs), outputs);
  stand_in(reason, std::move(inputs), outputs,
           [&](const Tensors& in, Outputs& out) { op.run(*host_, attributes, in, out); });
}

void Placement::run(const UserKernel& kernel, const Tensors& inputs, int output_count,
                    Outputs& outputs) {
  std::vector<bool> wanted;
  for (int i = 0; i < output_count; ++i) wanted.push_back(outputs.is_read(i));
  const auto on_host = [&](const Tensors& in, Outputs& out) {
    kernel.run_on_host(*host_, in, wanted, out);
  };
  if (!gpu_) return on_host(inputs, outputs);
  std::string reason = obstacle();
  if (!reason.empty()) return stand_in(reason, inputs, outputs, on_host);

  try {
    const Executable& executable =
        kernel.executable_for(*gpu_->device, inputs, wanted, std::chrono::minutes(1));
    if (gpu_->trials) reason = gpu_->trials->of_kernels(*host_, *gpu_, executable.kind());
    if (gpu_->is_deterministic && executable.scatters()) reason = kAtomicSums;
    if (reason.empty()) return executable.run(*gpu_->device, inputs, outputs);
  } catch (const Unavailable& error) {
    reason = error.what();
  }
  stand_in(reason, inputs, outputs, on_host);
}

}  // namespace gs
