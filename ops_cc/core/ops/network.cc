// Network: a run of narrow dense layers, each with its activation.
//
// Mlp is the same with all parameters in one vector, and one activation between the layers. With
// several `parts`, its x holds the jets of math/jets.h, one part after another. Those give the
// second and third derivatives by x.
#include "core/ops/network.h"

#include <numeric>
#include <sstream>

#include "core/ops/activations.h"

namespace gs {
namespace {

// More of the layers' results would not stay in the last cache, and are computed again.
constexpr int64_t kMaxReserve = 1 << 22;

// The job without its memory and rows.
NetworkJob layout_of(const Integers& widths, const std::vector<std::string>& activations) {
  if (widths.size() < 2 || widths.size() > kMaxNetworkLayers + 1 ||
      !std::all_of(widths.begin(), widths.end(), is_narrow) ||
      std::accumulate(widths.begin(), widths.end(), int64_t{0}) > kMaxNetworkFeatures) {
    reject("widths must be 2 to ", kMaxNetworkLayers + 1, " numbers from 1 to ", kMaxNetworkWidth,
           ", whose sum is at most ", kMaxNetworkFeatures);
  }
  NetworkJob job;
  job.layer_count = widths.size() - 1;
  if (activations.size() + 1 != widths.size()) {
    reject(job.layer_count, " layers need as many activations, not ", activations.size());
  }
  for (int i = 0; i < job.layer_count; ++i) {
    const Activation& activation = activation_named(activations[i]);
    NetworkLayer& layer = job.layers[i];
    layer.inputs = widths[i];
    layer.outputs = widths[i + 1];
    layer.activation = activation.value;
    layer.is_piecewise = activation.is_piecewise;
    layer.chain = activation.chain();
    layer.slopes_at = job.kept_features;
    layer.values_at = job.kept_features += layer.is_piecewise ? 0 : layer.outputs;
    job.kept_features += i + 1 < job.layer_count ? layer.outputs : 0;
    layer.share_at = job.parameter_count;
    job.parameter_count += (layer.inputs + 1) * layer.outputs;
  }
  return job;
}

Shape result_shape(const NetworkJob& job, const Shape& x) {
  if (x.rank() == 0 || !compatible(x[-1], job.layers[0].inputs)) {
    reject("x of shape ", x, " does not fit a first layer of ", job.layers[0].inputs, " inputs");
  }
  return x.before(-1) + Shape{job.layers[job.layer_count - 1].outputs};
}

void set_input(NetworkJob& job, const Device& device, const Tensor& x) {
  job.dtype = x.dtype;
  job.x = x.data;
  job.rows = x.shape.before(-1).size() / job.parts;
  // Enough segments to keep a GPU busy, and none so long that its sums would drift.
  job.segment_rows = device.prefers_tiles()
                         ? segment_rows_for(job.rows, job.parameter_count)
                         : std::clamp<int64_t>(round_up(job.rows / 512, 16), 16, 4096);
  job.segments = ceil_div(job.rows, job.segment_rows);
}

void run_forward(Call& call, NetworkJob& job) {
  const Tensor x = operand_for(call.device, call.inputs[0]);
  const Tensor out = call.output(0), y = result_for(call.device, out);
  set_input(job, call.device, x);
  job.y = y.data;
  call.device.run_network(job);
  finish(call.device, y, out);
}

// Gives each segment's part of the gradient of the parameters, if that is wanted.
Tensor run_backward(Call& call, NetworkJob& job, bool wants_parameters) {
  Device& device = call.device;
  const Tensor d = operand_for(device, call.inputs[0]), x = operand_for(device, call.inputs[1]);
  set_input(job, device, x);
  Tensor out, dx, shares;
  if (call.wants(0)) dx = result_for(device, out = call.output(0));
  if (wants_parameters) shares = scratch(device, x.dtype, {job.segments, job.parameter_count});
  job.upstream = d.data;
  job.dx = dx.data;
  job.shares = shares.data;
  if (job.rows > 0) device.run_network(job);
  if (call.wants(0)) finish(device, dx, out);
  return shares;
}

// Network.

// `parameters` are each layer's weights, and then its bias.
NetworkJob layout_of(const Shapes& parameters, const std::string& activations) {
  if (parameters.empty() || parameters.size() % 2) reject("each layer needs weights and a bias");
  Integers widths;
  for (size_t i = 0; i < parameters.size(); i += 2) {
    const Shape &w = parameters[i], &b = parameters[i + 1];
    if (w.rank() != 2 || b != w.from(1) || (i > 0 && w[0] != widths.back())) {
      reject("layer ", i / 2, " has weights of shape ", w, " and a bias of shape ", b,
             ", which do not fit each other or the layer before");
    }
    if (i == 0) widths.push_back(w[0]);
    widths.push_back(w[1]);
  }
  std::vector<std::string> names;
  std::istringstream list(activations);
  for (std::string name; std::getline(list, name, ',');) names.push_back(name);
  return layout_of(widths, names);
}

// The second output is for the gradient kernel alone.
Shapes network_shape(const Shapes& inputs, const Attributes& attributes) {
  const Shapes parameters(inputs.begin() + 1, inputs.end());
  const auto is_open = [](const Shape& shape) {
    return std::count(shape.begin(), shape.end(), kUnknown);
  };
  if (inputs[0].rank() > 0 && std::any_of(parameters.begin(), parameters.end(), is_open)) {
    return {inputs[0].before(-1) + Shape{kUnknown}, {kUnknown}};
  }
  const NetworkJob job = layout_of(parameters, attributes.get<std::string>("activations"));
  const Shape y = result_shape(job, inputs[0]);
  if (!attributes.get<bool>("saves")) return {y, {0}};
  if (is_open(y)) return {y, {kUnknown}};
  const int64_t size = (y.before(-1) + Shape{job.kept_features}).size();
  return {y, {size <= kMaxReserve ? size : 0}};
}

// `held` keeps any copies of the parameters alive.
NetworkJob job_for(Call& call, size_t first, size_t end, const std::string& activations,
                   Tensors& held) {
  Shapes shapes;
  for (size_t i = first; i < end; ++i) {
    shapes.push_back(held.emplace_back(operand_for(call.device, call.inputs[i])).shape);
  }
  NetworkJob job = layout_of(shapes, activations);
  for (int i = 0; i < job.layer_count; ++i) {
    job.layers[i].weights = held[2 * i].data;
    job.layers[i].bias = held[2 * i + 1].data;
  }
  return job;
}

// 16-bit results are too coarse to go on from.
bool is_usable(const Tensor& kept) { return kept.size() > 0 && !is_half(kept.dtype); }

// Mlp.

NetworkJob mlp_layout(const Attributes& attributes) {
  const auto& widths = attributes.get<Integers>("widths");
  std::vector<std::string> names(std::max<size_t>(widths.size(), 2) - 2,
                                 activation_of(attributes).name);
  names.push_back("linear");
  NetworkJob job = layout_of(widths, names);
  const int64_t parts = attributes.get<int64_t>("parts");
  const bool is_tanh = activation_of(attributes).value == kFormula<math::Tanh>;
  if (parts != 1 && ((parts != 2 && parts != 4) || !is_tanh)) {
    reject("parts must be 1 or, with tanh, 2 or 4, not ", parts);
  }
  job.parts = parts;
  return job;
}

Shapes mlp_shape(const Shapes& inputs, const Attributes& attributes) {
  const Shape &x = inputs[0], &parameters = inputs[1];
  const NetworkJob job = mlp_layout(attributes);
  const Shape y = result_shape(job, x);
  if (job.parts > 1 && (x.rank() != 2 || (x[0] != kUnknown && x[0] % job.parts != 0))) {
    reject("x of shape ", x, " is no matrix of ", job.parts, " equal parts");
  }
  if (const Shape expected{job.parameter_count}; !compatible(parameters, expected)) {
    reject("parameters must have shape ", expected, ", not ", parameters);
  }
  return {y};
}

NetworkJob mlp_job(const Attributes& attributes, const Tensor& parameters) {
  NetworkJob job = mlp_layout(attributes);
  for (int i = 0; i < job.layer_count; ++i) {
    NetworkLayer& layer = job.layers[i];
    const auto from = [&](int64_t at) { return parameters.rows(at, job.parameter_count).data; };
    layer.weights = from(layer.share_at);
    layer.bias = from(layer.share_at + layer.inputs * layer.outputs);
  }
  return job;
}

void mlp(Call& call) {
  const Tensor parameters = operand_for(call.device, call.inputs[1]);
  NetworkJob job = mlp_job(call.attributes, parameters);
  run_forward(call, job);
}

void mlp_gradient(Call& call) {
  const Tensor parameters = operand_for(call.device, call.inputs[2]);
  NetworkJob job = mlp_job(call.attributes, parameters);
  const Tensor shares = run_backward(call, job, call.wants(1));
  if (call.wants(1)) reduce(call.device, Fold::kSum, {shares}, call.output(1));
}

}  // namespace

void run_layers(Call& call, const std::string& activations) {
  Tensors held;
  NetworkJob job = job_for(call, 1, call.inputs.size(), activations, held);
  if (call.wants(1)) {
    const Tensor reserve = call.output(1);
    is_usable(reserve) ? void(job.reserve = reserve.data) : assign(call.device, 0.0, reserve);
  }
  run_forward(call, job);
}

void run_layers_backward(Call& call, const std::string& activations) {
  Tensors held;
  const size_t end = call.inputs.size() - 2;
  NetworkJob job = job_for(call, 2, end, activations, held);
  const Tensor &y = call.inputs[end], &reserve = call.inputs[end + 1];
  if (is_usable(reserve)) job.reserve = reserve.data;
  if (job.reserve || (job.kept_features == 0 && is_usable(y))) job.y = y.data;
  bool wants_parameters = false;
  for (size_t i = 1; i <= held.size(); ++i) wants_parameters |= call.wants(i);
  const Tensor shares = run_backward(call, job, wants_parameters);
  if (!wants_parameters) return;
  const Tensor totals = scratch(call.device, shares.dtype, {job.parameter_count});
  reduce(call.device, Fold::kSum, {shares}, totals);
  for (size_t i = 0, at = 0; i < held.size(); at += held[i++].size()) {
    if (!call.wants(i + 1)) continue;
    const Tensor part = totals.rows(at, at + held[i].size());
    assign(call.device, part.reshaped(held[i].shape), call.output(i + 1));
  }
}

void add_network_ops(std::vector<Op>& ops) {
  const auto by_attribute = [](auto run) {
    return [run](Call& call) { run(call, call.attributes.get<std::string>("activations")); };
  };
  ops.push_back({"Network",
                 {"x", Port::list("parameters")},
                 {"result", "reserve"},
                 {{"activations", std::string("linear")}, {"saves", false}},
                 network_shape,
                 by_attribute(run_layers)});
  ops.push_back(gradient_of(ops.back(), by_attribute(run_layers_backward), /*takes_outputs=*/true));
  ops.push_back(
      {"Mlp",
       {"x", "parameters"},
       {"result"},
       {{"widths", Integers{}}, {"activation", std::string("linear")}, {"parts", int64_t{1}}},
       mlp_shape,
       mlp});
  ops.push_back(gradient_of(ops.back(), mlp_gradient));
}

}  // namespace gs
