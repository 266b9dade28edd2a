// Mlp: a run of narrow dense layers, with one activation between each and the next.
//
// With several `parts`, x holds the jets of math/jets.h, one part after another. Those give the
// second and third derivatives by x.
#include <numeric>

#include "core/ops/activations.h"

namespace gs {
namespace {

// The job without its memory and rows.
NetworkJob layout_of(const Attributes& attributes) {
  const auto& widths = attributes.get<Integers>("widths");
  const auto is_narrow = [](int64_t width) { return 1 <= width && width <= kMaxNetworkWidth; };
  if (widths.size() < 2 || widths.size() > kMaxNetworkLayers + 1 ||
      !std::all_of(widths.begin(), widths.end(), is_narrow) ||
      std::accumulate(widths.begin(), widths.end(), int64_t{0}) > kMaxNetworkFeatures) {
    reject("widths must be 2 to ", kMaxNetworkLayers + 1, " numbers from 1 to ", kMaxNetworkWidth,
           ", whose sum is at most ", kMaxNetworkFeatures);
  }
  const Activation& activation = activation_of(attributes);
  NetworkJob job;
  job.layers = widths.size() - 1;
  std::copy(widths.begin(), widths.end(), job.widths);
  job.activation = activation.value;
  job.chain = activation.is_piecewise ? kFormula<math::Both> : kFormula<math::Up>;
  const int64_t parts = attributes.get<int64_t>("parts");
  if (parts != 1 && ((parts != 2 && parts != 4) || job.activation != kFormula<math::Tanh>)) {
    reject("parts must be 1 or, with tanh, 2 or 4, not ", parts);
  }
  job.parts = parts;
  return job;
}

Shapes network_shape(const Shapes& inputs, const Attributes& attributes) {
  const Shape &x = inputs[0], &parameters = inputs[1];
  const NetworkJob job = layout_of(attributes);
  if (x.rank() == 0 || !compatible(x[-1], job.widths[0])) {
    reject("x of shape ", x, " does not fit a first layer of ", job.widths[0], " inputs");
  }
  if (job.parts > 1 && (x.rank() != 2 || (x[0] != kUnknown && x[0] % job.parts != 0))) {
    reject("x of shape ", x, " is no matrix of ", job.parts, " equal parts");
  }
  if (const Shape expected{job.parameter_count()}; !compatible(parameters, expected)) {
    reject("parameters must have shape ", expected, ", not ", parameters);
  }
  return {x.before(-1) + Shape{job.widths[job.layers]}};
}

NetworkJob job_for(const Call& call, const Tensor& x, const Tensor& parameters) {
  NetworkJob job = layout_of(call.attributes);
  job.dtype = x.dtype;
  job.x = x.data;
  job.parameters = parameters.data;
  job.rows = x.shape.before(-1).size() / job.parts;
  // Enough segments to keep the device busy, and none so long that its sums would drift. They
  // depend on the shape alone, and so does the result.
  const int64_t shortest = call.device.prefers_tiles() ? 256 : 16;
  const int64_t enough = call.device.prefers_tiles() ? 64 : 512;
  job.segment_rows = std::clamp<int64_t>(round_up(job.rows / enough, shortest), shortest, 4096);
  job.segments = ceil_div(job.rows, job.segment_rows);
  return job;
}

void network(Call& call) {
  Device& device = call.device;
  const Tensor x = operand_for(device, call.inputs[0]),
               parameters = operand_for(device, call.inputs[1]);
  const Tensor out = call.output(0), y = result_for(device, out);
  NetworkJob job = job_for(call, x, parameters);
  job.y = y.data;
  device.run_network(job);
  finish(device, y, out);
}

// It computes the layers again, so that the forward op need store none.
void network_gradient(Call& call) {
  Device& device = call.device;
  const Tensor d = operand_for(device, call.inputs[0]), x = operand_for(device, call.inputs[1]);
  const Tensor parameters = operand_for(device, call.inputs[2]);
  NetworkJob job = job_for(call, x, parameters);
  Tensor out, dx, shares;
  if (call.wants(0)) dx = result_for(device, out = call.output(0));
  if (call.wants(1)) shares = scratch(device, x.dtype, Shape{job.segments} + parameters.shape);
  job.upstream = d.data;
  job.dx = dx.data;
  job.shares = shares.data;
  if (job.rows > 0) device.run_network(job);
  if (call.wants(0)) finish(device, dx, out);
  if (call.wants(1)) reduce(device, Fold::kSum, {shares}, call.output(1));
}

}  // namespace

void add_network_ops(std::vector<Op>& ops) {
  ops.push_back(
      {"Mlp",
       {"x", "parameters"},
       {"result"},
       {{"widths", Integers{}}, {"activation", std::string("linear")}, {"parts", int64_t{1}}},
       network_shape,
       network});
  ops.push_back(gradient_of(ops.back(), network_gradient));
}

}  // namespace gs
