// The dense layer: a product, a bias and an activation.
#include "core/ops/activations.h"
#include "core/ops/network.h"

namespace gs {
namespace {

// The second output is for the gradient kernel alone.
Shapes dense_shape(const Shapes& inputs, const Attributes& attributes) {
  const Shape &x = inputs[0], &w = inputs[1], &b = inputs[2];
  if (x.rank() == 0 || w.rank() != 2 || !compatible(x[-1], w[0])) {
    reject("x of shape ", x, " does not fit w of shape ", w,
           ": they must be (..., in) and (in, out)");
  }
  if (!compatible(b, w.from(1))) reject("b of shape ", b, " does not fit w of shape ", w);
  const Shape y = x.before(-1) + merge(b, w.from(1));
  return {y, activation_of(attributes).is_piecewise ? Shape{0} : y};
}

Tensor as_matrix(const Tensor& tensor) {
  return tensor.reshaped({tensor.shape.before(-1).size(), tensor.shape[-1]});
}

// Such a layer reserves the slopes of its activation, as a network does. Any other reserves what
// the activation was given.
bool suits_a_network(const Tensor& w) {
  return is_narrow(w.shape[0]) && is_narrow(w.shape[1]) && !is_half(w.dtype);
}

void dense(Call& call) {
  const Activation& activation = activation_of(call.attributes);
  const bool reserves_slopes = suits_a_network(call.inputs[1]);
  if (reserves_slopes && call.device.prefers_tiles()) return run_layers(call, activation.name);
  Epilogue epilogue{call.inputs[2], activation.value, std::nullopt};
  if (call.wants(1)) {
    const Tensor reserve = call.output(1);
    if (!activation.is_piecewise) epilogue.preactivation = as_matrix(reserve);
  }
  multiply(call.device, {as_matrix(call.inputs[0])}, {call.inputs[1]}, as_matrix(call.output(0)),
           epilogue);
  if (const auto& z = epilogue.preactivation; z && reserves_slopes) {
    map(call.device, {1.0, *z}, {{activation.gradient, *z}});
  }
}

// Each tile of rows goes through all three gradients while it is in cache, and leaves its own
// share of those of the weights and the bias.
void dense_gradient(Call& call) {
  const Activation& activation = activation_of(call.attributes);
  const bool has_slopes = suits_a_network(call.inputs[2]);
  if (has_slopes && call.device.prefers_tiles()) return run_layers_backward(call, activation.name);
  const Formula chain = has_slopes ? activation.chain() : activation.gradient;
  const Tensor d = as_matrix(call.inputs[0]), x = as_matrix(call.inputs[1]);
  const Tensor w = operand_for(call.device, call.inputs[2]);
  const Tensor kept = as_matrix(call.inputs[activation.is_piecewise ? 4 : 5]);
  const int64_t rows = x.shape[0], in = w.shape[0], out = w.shape[1];
  // Threads share a few tiles badly, and do better on the products of a single one.
  const int64_t min_rows = std::max<int64_t>(128, 4 * std::min(in, out));
  const Tiling tiling(call.device, rows, std::max(in, out), rows < 4 * min_rows ? rows : min_rows);

  const auto shares_of = [&](int output) -> std::optional<Tensor> {
    if (!call.wants(output)) return std::nullopt;
    const Shape shape = Shape{std::max<int64_t>(1, tiling.count())} + call.inputs[1 + output].shape;
    return shape[0] == 1 ? call.output(output).reshaped(shape)
                         : scratch(call.device, d.dtype, shape);
  };
  std::optional<Tensor> dx;
  if (call.wants(0)) dx = as_matrix(call.output(0));
  const std::optional<Tensor> dw = shares_of(1), db = shares_of(2);

  tiling.run([&](Device& device, const Tiling::Tile& tile) {
    Tensor dz = tile(d);
    if (activation.value != kIdentity) {
      dz = allocate(device, w.dtype, dz.shape);
      map(device, {tile(d), tile(kept)}, {{chain, dz}});
    }
    const auto share = [&](const Tensor& shares) {
      return shares.rows(tile.index, tile.index + 1).reshaped(shares.shape.from(1));
    };
    if (db) reduce(device, Fold::kSum, {dz}, share(*db));
    if (dx) multiply(device, {dz}, ~Factor{w}, tile(*dx));
    if (dw) multiply(device, ~Factor{tile(x)}, {dz}, share(*dw));
  });
  if (tiling.count() > 1) {
    if (dw) reduce(call.device, Fold::kSum, {*dw}, call.output(1));
    if (db) reduce(call.device, Fold::kSum, {*db}, call.output(2));
  }
}

}  // namespace

void add_dense_ops(std::vector<Op>& ops) {
  ops.push_back({"Dense",
                 {"x", "w", "b"},
                 {"result", "reserve"},
                 {{"activation", std::string("linear")}},
                 dense_shape,
                 dense});
  ops.push_back(gradient_of(ops.back(), dense_gradient, /*takes_outputs=*/true));
}

}  // namespace gs
