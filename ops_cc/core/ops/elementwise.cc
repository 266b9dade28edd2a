// The ops that apply one formula to inputs that broadcast, and their gradients.
#include "core/op.h"

namespace gs {
namespace {

// What this file needs of a formula type, so that one copy of the code serves them all.
struct Elementwise {
  const char* name;
  int arity, conditions, passes_upstream;
  Formula value;
  std::vector<Formula> gradients;
};

template <class F, class... Gradients>
Elementwise describe(math::List<Gradients...>) {
  return {
      F::name, F::arity, F::conditions, F::passes_upstream, kFormula<F>, {kFormula<Gradients>...}};
}

Shapes joint_shape(const Shapes& inputs, const Attributes&) {
  Shape joint = inputs[0];
  for (size_t i = 1; i < inputs.size(); ++i) joint = broadcast(joint, inputs[i]);
  return {joint};
}

Op value_op(const Elementwise& f, Role result) {
  std::vector<Port> inputs(f.conditions, {"condition", Role::kBool});
  for (const char* name : {"a", "b", "c"}) {
    if (static_cast<int>(inputs.size()) < f.arity) inputs.push_back(name);
  }
  return {f.name, inputs, {{"result", result}}, {}, joint_shape, [formula = f.value](Call& call) {
            map(call.device, {call.inputs.begin(), call.inputs.end()},
                {{formula, call.output_in_place(0)}});
          }};
}

void sum_like(Call& call, int input, int output, const Shape& like) {
  if (call.inputs[input].size() == like.size()) return call.pass_through(input, output);
  reduce(call.device, Fold::kSum, {call.inputs[input]}, call.output(output));
}

// Gradients of full size share one pass. Each broadcast input gets a pass that sums as it goes.
void compute_gradients(const Elementwise& f, Call& call) {
  const Inputs inputs(call.inputs.begin(), call.inputs.end());
  const Tensor& upstream = call.inputs[0];
  std::vector<Output> full;
  for (int i = 0; i < static_cast<int>(f.gradients.size()); ++i) {
    if (!call.wants(i)) continue;
    const Shape& shape = call.inputs[1 + f.conditions + i].shape;
    if (f.passes_upstream >> i & 1) {
      sum_like(call, 0, i, shape);
    } else if (shape.size() == upstream.size()) {
      const Tensor out = f.arity == 1 ? call.output_in_place(i) : call.output(i);
      full.push_back({f.gradients[i], out.reshaped(upstream.shape)});
    } else {
      reduce(call.device, Fold::kSum, inputs, {f.gradients[i], call.output(i)});
    }
  }
  map(call.device, inputs, full);
}

template <class... Ops>
std::vector<Elementwise> describe_differentiable(math::List<Ops...>) {
  return {describe<Ops>(math::gradients_of<Ops>())...};
}

template <class... Ops>
std::vector<Elementwise> describe_comparisons(math::List<Ops...>) {
  return {describe<Ops>(math::List<>{})...};
}

// Each is the other's gradient. They read only the shape of `like`.
void add_broadcasting_pair(std::vector<Op>& ops) {
  ops.push_back({"BroadcastLike", {"x", "like"}, {"result"}, {}, joint_shape, [](Call& call) {
                   const Tensor& x = call.inputs[0];
                   if (x.size() == broadcast(x.shape, call.inputs[1].shape).size()) {
                     return call.pass_through(0, 0);
                   }
                   assign(call.device, x, call.output(0));
                 }});
  const auto shape_of_like = [](const Shapes& inputs, const Attributes&) -> Shapes {
    if (!compatible(broadcast(inputs[0], inputs[1]), inputs[0])) {
      reject("cannot sum shape ", inputs[0], " down to ", inputs[1]);
    }
    return {inputs[1]};
  };
  ops.push_back({"SumLike", {"x", "like"}, {"result"}, {}, shape_of_like, [](Call& call) {
                   sum_like(call, 0, 0, call.inputs[1].shape);
                 }});
}

}  // namespace

void add_elementwise_ops(std::vector<Op>& ops) {
  for (const Elementwise& f : describe_differentiable(math::DifferentiableOps{})) {
    ops.push_back(value_op(f, Role::kFloat));
    ops.push_back(gradient_of(ops.back(), [f](Call& call) { compute_gradients(f, call); }));
  }
  for (const Elementwise& f : describe_comparisons(math::ComparisonOps{})) {
    ops.push_back(value_op(f, Role::kBool));
  }
  add_broadcasting_pair(ops);
}

}  // namespace gs
