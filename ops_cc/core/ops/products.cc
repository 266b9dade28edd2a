// Products of matrices and vectors, and the dense layer.
#include "core/ops/activations.h"

namespace gs {
namespace {

using namespace math;

// The shape of a product of a and b, given what their last `core_axes` axes yield.
Shape batched(const Shape& a, const Shape& b, int core_axes, const Shape& core) {
  if (!broadcastable(a.before(-core_axes), b.before(-core_axes))) {
    reject("the batch axes of shapes ", a, " and ", b, " do not broadcast");
  }
  return broadcast(a.before(-core_axes), b.before(-core_axes)) + core;
}

void expect_rank(const Shape& a, const Shape& b, int rank) {
  if (a.rank() < rank || b.rank() < rank) {
    reject("shapes ", a, " and ", b, " must both have a rank of ", rank, " or more");
  }
}

Shapes matmul_shape(const Shapes& inputs, const Attributes& attributes) {
  const Shape &a = inputs[0], &b = inputs[1];
  expect_rank(a, b, 2);
  const int a_inner = attributes.get<bool>("transpose_a") ? -2 : -1;
  const int b_inner = attributes.get<bool>("transpose_b") ? -1 : -2;
  if (!compatible(a[a_inner], b[b_inner])) {
    reject("cannot multiply shapes ", a, " and ", b, ": ", a[a_inner], " columns meet ", b[b_inner],
           " rows");
  }
  return {batched(a, b, 2, {a[-3 - a_inner], b[-3 - b_inner]})};
}

std::pair<Factor, Factor> factors(const Call& call, int first) {
  return {{call.inputs[first], call.attributes.get<bool>("transpose_a")},
          {call.inputs[first + 1], call.attributes.get<bool>("transpose_b")}};
}

void matmul(Call& call) {
  const auto [a, b] = factors(call, 0);
  multiply(call.device, a, b, call.output(0));
}

void matmul_gradient(Call& call) {
  const auto [a, b] = factors(call, 1);
  const Factor d{call.inputs[0]};
  const auto store = [&](int output, bool transposed, const Factor& left, const Factor& right) {
    if (!call.wants(output)) return;
    multiply(call.device, transposed ? ~right : left, transposed ? ~left : right,
             call.output(output));
  };
  store(0, a.transposed, d, ~b);
  store(1, b.transposed, ~a, d);
}

// Dot and Outer multiply views of their inputs. `shapes` are those of the result, a and b.
template <Shapes (*kViews)(const Shape& result, const Shape& a, const Shape& b)>
void add_vector_product(std::vector<Op>& ops, const char* name, const Op::ShapeRule& shape_rule) {
  const auto value = [](Call& call) {
    const Tensor &a = call.inputs[0], &b = call.inputs[1], out = call.output(0);
    const Shapes views = kViews(out.shape, a.shape, b.shape);
    reduce<Multiply>(call.device, Fold::kSum, {a.reshaped(views[1]), b.reshaped(views[2])},
                     out.reshaped(views[0]));
  };
  const auto gradient = [](Call& call) {
    const Tensors& in = call.inputs;
    const Shapes views = kViews(in[0].shape, in[1].shape, in[2].shape);
    for (int i : {0, 1}) {
      if (!call.wants(i)) continue;
      reduce<Up>(call.device, Fold::kSum,
                 {in[0].reshaped(views[0]), in[2 - i].reshaped(views[2 - i])},
                 call.output(i).reshaped(views[1 + i]));
    }
  };
  ops.push_back({name, {"a", "b"}, {"result"}, {}, shape_rule, value});
  ops.push_back(gradient_of(ops.back(), gradient));
}

Shapes dot_shape(const Shapes& inputs, const Attributes&) {
  const Shape &a = inputs[0], &b = inputs[1];
  expect_rank(a, b, 1);
  if (!compatible(a[-1], b[-1])) reject("shapes ", a, " and ", b, " differ in their last axis");
  return {batched(a, b, 1, {})};
}

Shapes dot_views(const Shape& result, const Shape& a, const Shape& b) {
  return {result + Shape{1}, a, b};
}

Shapes outer_shape(const Shapes& inputs, const Attributes&) {
  const Shape &a = inputs[0], &b = inputs[1];
  expect_rank(a, b, 1);
  return {batched(a, b, 1, {a[-1], b[-1]})};
}

Shapes outer_views(const Shape& result, const Shape& a, const Shape& b) {
  return {result, a + Shape{1}, b.before(-1) + Shape{1, b[-1]}};
}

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

void dense(Call& call) {
  const Activation& activation = activation_of(call.attributes);
  Epilogue epilogue{call.inputs[2], activation.value, std::nullopt};
  if (call.wants(1)) {
    const Tensor reserve = call.output(1);
    if (!activation.is_piecewise) epilogue.preactivation = as_matrix(reserve);
  }
  multiply(call.device, {as_matrix(call.inputs[0])}, {call.inputs[1]}, as_matrix(call.output(0)),
           epilogue);
}

// Each tile of rows goes through all three gradients while it is in cache, and leaves its own
// share of those of the weights and the bias.
void dense_gradient(Call& call) {
  const Activation& activation = activation_of(call.attributes);
  const Tensor d = as_matrix(call.inputs[0]), x = as_matrix(call.inputs[1]);
  const Tensor w = operand_for(call.device, call.inputs[2]);
  const Tensor z = as_matrix(call.inputs[activation.is_piecewise ? 4 : 5]);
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
      map(device, {tile(d), tile(z)}, {{activation.gradient, dz}});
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

void add_product_ops(std::vector<Op>& ops) {
  ops.push_back({"Matmul",
                 {"a", "b"},
                 {"result"},
                 {{"transpose_a", false}, {"transpose_b", false}},
                 matmul_shape,
                 matmul});
  ops.push_back(gradient_of(ops.back(), matmul_gradient));
  add_vector_product<dot_views>(ops, "Dot", dot_shape);
  add_vector_product<outer_views>(ops, "Outer", outer_shape);
  ops.push_back({"Dense",
                 {"x", "w", "b"},
                 {"result", "reserve"},
                 {{"activation", std::string("linear")}},
                 dense_shape,
                 dense});
  ops.push_back(gradient_of(ops.back(), dense_gradient, /*takes_outputs=*/true));
}

}  // namespace gs
