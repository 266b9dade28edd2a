// Softmax, its logarithm, and the cross entropies.
#include "core/op.h"
#include "core/ops/indexing.h"
#include "core/ops/rows.h"

namespace gs {
namespace {

using namespace math;

void for_rows_along(int64_t axis, const Tensor& x, Call& call,
                    const std::function<void(const Rows&)>& compute) {
  Shape kept = x.shape;
  kept[resolve_axis(axis, x.shape)] = 1;
  for_rows(call.device, x.shape, kept, compute);
}

// The two terms that turn logits into log probabilities.
struct Normaliser {
  Tensor peak, log_sum;

  Normaliser(const Rows& rows, const Tensor& x)
      : peak(rows.fold(Fold::kMax, {x})),
        log_sum(rows.update<Log>(rows.sum<ShiftedExp>({x, peak}))) {}
};

// Fills `exponentials` in proportion to the softmax of x, and returns their sums.
Tensor exponentiate(const Rows& rows, const Tensor& x, const Tensor& exponentials) {
  map<ShiftedExp>(rows.device, {x, rows.fold(Fold::kMax, {x})}, exponentials);
  return rows.sum({exponentials});
}

struct Softmax {
  static constexpr bool kIsLogarithm = false;

  static void value(const Rows& rows, const Tensor& x, const Tensor& y) {
    const Tensor exponentials = workspace_for(rows.device, y);
    map<Divide>(rows.device, {exponentials, exponentiate(rows, x, exponentials)}, y);
  }
  static void gradient(const Rows& rows, const Tensor& d, const Tensor& y, const Tensor& dx) {
    map<SoftmaxGradient>(rows.device, {d, y, rows.sum<Up>({d, y})}, dx);
  }
};

struct LogSoftmax {
  static constexpr bool kIsLogarithm = true;

  static void value(const Rows& rows, const Tensor& x, const Tensor& y) {
    const auto [peak, log_sum] = Normaliser(rows, x);
    map<LogProbability>(rows.device, {x, peak, log_sum}, y);
  }
  static void gradient(const Rows& rows, const Tensor& d, const Tensor& y, const Tensor& dx) {
    map<LogSoftmaxGradient>(rows.device, {d, y, rows.sum({d})}, dx);
  }
};

// `value` and `upstream` are given for a gradient.
template <class Function>
bool in_one_go(Call& call, const Tensor& x, const Tensor& out, const void* value = nullptr,
               const void* upstream = nullptr) {
  const int axis = resolve_axis(call.attributes.get<int64_t>("axis"), x.shape);
  return x.size() > 0 &&
         call.device.try_softmax({x.dtype, x.shape.before(axis).size(), x.shape[axis],
                                  x.shape.from(axis + 1).size(), Function::kIsLogarithm, x.data,
                                  value, upstream, out.data});
}

template <class Function>
void add_softmax(std::vector<Op>& ops, const char* name) {
  const auto shape_rule = [](const Shapes& inputs, const Attributes& attributes) {
    resolve_axis(attributes.get<int64_t>("axis"), inputs[0]);
    return inputs;
  };
  const auto value = [](Call& call) {
    const Tensor &x = call.inputs[0], y = call.output_in_place(0);
    if (in_one_go<Function>(call, x, y)) return;
    for_rows_along(call.attributes.get<int64_t>("axis"), x, call,
                   [&](const Rows& rows) { Function::value(rows, rows.full(x), rows.full(y)); });
  };
  const auto gradient = [](Call& call) {
    if (!call.wants(0)) return;
    const Tensor &d = call.inputs[0], &x = call.inputs[1], &y = call.inputs[2], dx = call.output(0);
    if (in_one_go<Function>(call, x, dx, y.data, d.data)) return;
    for_rows_along(call.attributes.get<int64_t>("axis"), x, call, [&](const Rows& rows) {
      // A 16-bit result is too coarse to take differences from.
      const Tensor precise = workspace_for(rows.device, rows.full(y));
      if (precise.dtype != y.dtype) Function::value(rows, rows.full(x), precise);
      Function::gradient(rows, rows.full(d), precise, rows.full(dx));
    });
  };
  ops.push_back({name, {"logits"}, {"result"}, {{"axis", int64_t{-1}}}, shape_rule, value});
  ops.push_back(gradient_of(ops.back(), gradient, /*takes_outputs=*/true));
}

// One loss a row. `labels` covers the first `label_axes` axes of the logits.
Shapes loss_shape(const Shape& labels, const Shape& logits, int label_axes, const char* rule) {
  if (logits.rank() == 0 || !compatible(labels, logits.before(label_axes))) {
    reject("labels of shape ", labels, " do not fit logits of shape ", logits, ": ", rule);
  }
  return {merge(labels.before(logits.rank() - 1), logits.before(-1))};
}

Shapes weighted_loss_shape(const Shapes& inputs, const Attributes&) {
  return loss_shape(inputs[0], inputs[1], inputs[1].rank(), "weights need one value a logit");
}

Shapes sparse_loss_shape(const Shapes& inputs, const Attributes&) {
  return loss_shape(inputs[0], inputs[1], -1, "class numbers need one value a row");
}

void weighted_loss(Call& call) {
  const Tensor &labels = call.inputs[0], &logits = call.inputs[1], loss = call.output(0);
  for_rows_along(-1, logits, call, [&](const Rows& rows) {
    const Tensor x = rows.full(logits);
    const auto [peak, log_sum] = Normaliser(rows, x);
    reduce<WeightedSurprise>(rows.device, Fold::kSum, {rows.full(labels), x, peak, log_sum},
                             rows.kept(loss));
  });
}

void weighted_loss_gradient(Call& call) {
  const Tensor &upstream = call.inputs[0], &labels = call.inputs[1], &logits = call.inputs[2];
  std::optional<Tensor> d_labels, d_logits;
  if (call.wants(0)) d_labels = call.output(0);
  if (call.wants(1)) d_logits = call.output(1);
  for_rows_along(-1, logits, call, [&](const Rows& rows) {
    const Tensor d = rows.kept(upstream), weights = rows.full(labels), x = rows.full(logits);
    if (d_labels) {
      const auto [peak, log_sum] = Normaliser(rows, x);
      map<WeightedSurprise>(rows.device, {d, x, peak, log_sum}, rows.full(*d_labels));
    }
    if (d_logits) {
      const Tensor dx = rows.full(*d_logits), exponentials = workspace_for(rows.device, dx);
      const Tensor scale =
          rows.update<Over>(rows.sum({weights}), exponentiate(rows, x, exponentials));
      map<CrossEntropyGradient>(rows.device, {d, weights, exponentials, scale}, dx);
    }
  });
}

// Pairs each row of `table` with the one value in `picks` that its label selects.
IndexJob by_label(const Tensor& labels, const Tensor& table, const Tensor& picks) {
  return {labels.size(),
          1,
          table.size() / labels.size(),
          1,
          1,
          table.dtype,
          labels.dtype,
          labels.data,
          table.data,
          picks.data};
}

void sparse_loss(Call& call) {
  const Tensor &labels = call.inputs[0], &logits = call.inputs[1], loss = call.output(0);
  check_indices(call.device, labels, logits.shape[-1], "label");
  for_rows_along(-1, logits, call, [&](const Rows& rows) {
    const Tensor x = rows.full(logits), out = rows.kept(loss);
    const auto [peak, log_sum] = Normaliser(rows, x);
    rows.device.gather(by_label(rows.kept(labels), x, out), nullptr);
    map<WeightedSurprise>(rows.device, {1.0, out, peak, log_sum}, out);
  });
}

void sparse_loss_gradient(Call& call) {
  if (!call.wants(0)) return;
  const Tensor &upstream = call.inputs[0], &labels = call.inputs[1], &logits = call.inputs[2];
  check_indices(call.device, labels, logits.shape[-1], "label");
  const Tensor d_logits = call.output(0);
  for_rows_along(-1, logits, call, [&](const Rows& rows) {
    const Tensor d = rows.kept(upstream), dx = rows.full(d_logits);
    const Tensor work = workspace_for(rows.device, dx);
    const Tensor per_row = exponentiate(rows, rows.full(logits), work);
    map<Over>(rows.device, {d, per_row}, per_row);
    map<Up>(rows.device, {per_row, work}, work);
    map<Negative>(rows.device, {d}, per_row);
    rows.device.scatter_add(by_label(rows.kept(labels), work, per_row));
    finish(rows.device, work, dx);
  });
}

}  // namespace

void add_softmax_ops(std::vector<Op>& ops) {
  add_softmax<Softmax>(ops, "Softmax");
  add_softmax<LogSoftmax>(ops, "LogSoftmax");
  ops.push_back({"SoftmaxCrossEntropy",
                 {"labels", "logits"},
                 {"result"},
                 {},
                 weighted_loss_shape,
                 weighted_loss});
  ops.push_back(gradient_of(ops.back(), weighted_loss_gradient));
  ops.push_back({"SparseSoftmaxCrossEntropy",
                 {{"labels", Role::kIndex}, "logits"},
                 {"result"},
                 {},
                 sparse_loss_shape,
                 sparse_loss});
  ops.push_back(gradient_of(ops.back(), sparse_loss_gradient));
}

}  // namespace gs
