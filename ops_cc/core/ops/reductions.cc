// Reductions over any set of axes, the mean squared error among them.
#include "core/op.h"
#include "core/ops/rows.h"

namespace gs {
namespace {

using namespace math;

const Attributes& reduction_defaults() {
  static const Attributes defaults{{"axes", Integers{}}, {"all_axes", false}, {"keepdims", false}};
  return defaults;
}

Shape reduced_shape(const Shape& shape, const Attributes& attributes, bool keepdims) {
  uint64_t reduced = 0;
  for (int64_t axis : attributes.get<Integers>("axes")) {
    const uint64_t bit = uint64_t{1} << resolve_axis(axis, shape);
    if (reduced & bit) reject("axis ", axis, " is given twice for shape ", shape);
    reduced |= bit;
  }
  if (attributes.get<bool>("all_axes")) reduced = ~uint64_t{0};
  Shape result;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (!(reduced >> axis & 1)) {
      result.push_back(shape[axis]);
    } else if (keepdims) {
      result.push_back(1);
    }
  }
  return result;
}

Shapes reduction_shape(const Shapes& inputs, const Attributes& attributes) {
  if (!compatible(inputs.front(), inputs.back())) {
    reject("shapes ", inputs.front(), " and ", inputs.back(), " must be equal");
  }
  return {reduced_shape(merge(inputs.front(), inputs.back()), attributes,
                        attributes.get<bool>("keepdims"))};
}

void for_rows_of(const Tensor& x, Call& call, const std::function<void(const Rows&)>& compute,
                 bool reads_once = false) {
  for_rows(call.device, x.shape, reduced_shape(x.shape, call.attributes, true), compute,
           reads_once);
}

struct Sum {
  static void value(const Rows& rows, const Tensor& x, const Tensor& y) {
    reduce(rows.device, Fold::kSum, {x}, y);
  }
  static void gradient(const Rows& rows, const Tensor& d, const Tensor&, const Tensor&,
                       const Tensor& dx) {
    assign(rows.device, d, dx);
  }
};

struct Mean {
  static void value(const Rows& rows, const Tensor& x, const Tensor& y) {
    reduce(rows.device, Fold::kSum, {x}, y, rows.length());
  }
  static void gradient(const Rows& rows, const Tensor& d, const Tensor&, const Tensor&,
                       const Tensor& dx) {
    assign(rows.device, rows.each<Divide>({d, rows.length()}), dx);
  }
};

template <Fold kFold>
struct Extremum {
  static void value(const Rows& rows, const Tensor& x, const Tensor& y) {
    reduce(rows.device, kFold, {x}, y);
  }
  static void gradient(const Rows& rows, const Tensor& d, const Tensor& x, const Tensor& y,
                       const Tensor& dx) {
    const Tensor share = rows.sum<Equal>({x, y});
    map<Over>(rows.device, {d, share}, share);
    map<ExtremumGradient>(rows.device, {share, x, y}, dx);
  }
};

struct Logsumexp {
  static void value(const Rows& rows, const Tensor& x, const Tensor& y) {
    const Tensor peak = rows.fold(Fold::kMax, {x});
    map<ShiftedLog>(rows.device, {rows.sum<ShiftedExp>({x, peak}), peak}, y);
  }
  // exp(x - y) alone would carry the rounding of a large y, so it is normalised again.
  static void gradient(const Rows& rows, const Tensor& d, const Tensor& x, const Tensor& y,
                       const Tensor& dx) {
    const Tensor exponentials = workspace_for(rows.device, dx);
    map<ShiftedExp>(rows.device, {x, y}, exponentials);
    const Tensor scale = rows.sum({exponentials});
    map<LogsumexpScale>(rows.device, {d, scale, y}, scale);
    map<Up>(rows.device, {scale, exponentials}, dx);
  }
};

struct Norm {
  static bool is_moderate(const Rows& rows, const Tensor& values) {
    const double limit = values.dtype == DType::kFloat64 ? 0x1p800 : 0x1p64;
    return rows.device.surely_within(values, 1 / limit, limit);
  }

  static void value(const Rows& rows, const Tensor& x, const Tensor& y) {
    // The plain sum is good unless a square overflowed, or those that underflowed could matter.
    const Tensor plain = rows.sum<Square>({x});
    if (is_moderate(rows, plain)) return map<Sqrt>(rows.device, {plain}, y);

    const Tensor scale = rows.update<NormScale>(rows.fold<Abs>(Fold::kMax, {x}));
    map<UnscaledRoot>(rows.device, {rows.sum<ScaledSquare>({x, scale}), scale}, y);
  }
  static void gradient(const Rows& rows, const Tensor& d, const Tensor& x, const Tensor& y,
                       const Tensor& dx) {
    // A 16-bit norm is rounded, and may have overflowed.
    const Tensor norm = workspace_for(rows.device, y);
    if (norm.data != y.data) value(rows, x, norm);
    const Tensor ratio = rows.each<Over>({d, norm});
    if (is_moderate(rows, rows.each<Abs>({ratio})))
      return map<Multiply>(rows.device, {ratio, x}, dx);

    const Tensor scale = rows.each<NormScale>({norm});
    map<NormGradient>(rows.device, {d, x, scale, rows.each<InverseNorm>({norm, scale})}, dx);
  }
};

template <class Reduction>
void add_reduction(std::vector<Op>& ops, const char* name) {
  constexpr bool kReadsOnce =
      kSame<Reduction, Sum> || kSame<Reduction, Mean> || kSame<Reduction, Norm>;
  ops.push_back(
      {name, {"x"}, {"result"}, reduction_defaults(), reduction_shape, [](Call& call) {
         const Tensor &x = call.inputs[0], y = call.output(0);
         for_rows_of(
             x, call, [&](const Rows& rows) { Reduction::value(rows, rows.full(x), rows.kept(y)); },
             kReadsOnce);
       }});
  const auto gradient = [](Call& call) {
    if (!call.wants(0)) return;
    const Tensor &d = call.inputs[0], &x = call.inputs[1], &y = call.inputs[2], dx = call.output(0);
    for_rows_of(
        x, call,
        [&](const Rows& rows) {
          Reduction::gradient(rows, rows.kept(d), rows.full(x), rows.kept(y), rows.full(dx));
        },
        kReadsOnce);
  };
  ops.push_back(gradient_of(ops.back(), gradient, /*takes_outputs=*/true));
}

void mean_squared_error(Call& call) {
  const Tensor &truth = call.inputs[0], &prediction = call.inputs[1], loss = call.output(0);
  for_rows_of(truth, call, [&](const Rows& rows) {
    reduce<SquaredDifference>(rows.device, Fold::kSum, {rows.full(truth), rows.full(prediction)},
                              rows.kept(loss), rows.length());
  });
}

void mean_squared_error_gradient(Call& call) {
  const Tensor &truth = call.inputs[1], &prediction = call.inputs[2];
  const Tensor d = call.inputs[0].reshaped(reduced_shape(truth.shape, call.attributes, true));
  const double scale = 2.0 * d.size() / truth.size();
  std::vector<Output> outputs;
  if (call.wants(0)) outputs.push_back({kFormula<ScaledDifference<1>>, call.output(0)});
  if (call.wants(1)) outputs.push_back({kFormula<ScaledDifference<-1>>, call.output(1)});
  map(call.device, {d, truth, prediction, scale}, outputs);
}

}  // namespace

void add_reduction_ops(std::vector<Op>& ops) {
  add_reduction<Sum>(ops, "ReduceSum");
  add_reduction<Mean>(ops, "ReduceMean");
  add_reduction<Extremum<Fold::kMax>>(ops, "ReduceMax");
  add_reduction<Extremum<Fold::kMin>>(ops, "ReduceMin");
  add_reduction<Logsumexp>(ops, "ReduceLogsumexp");
  add_reduction<Norm>(ops, "Norm");
  ops.push_back({"Mse",
                 {"y_true", "y_pred"},
                 {"result"},
                 reduction_defaults(),
                 reduction_shape,
                 mean_squared_error});
  ops.push_back(gradient_of(ops.back(), mean_squared_error_gradient));
}

}  // namespace gs
