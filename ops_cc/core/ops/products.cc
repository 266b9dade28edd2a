// Products of matrices and vectors.
#include "core/op.h"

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
}

}  // namespace gs
