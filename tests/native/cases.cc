#include "cases.h"

#include <random>

namespace gs::check {
namespace {

std::vector<Case> cases_of(const Op& op, int64_t rows, int64_t columns) {
  const auto call = [&](Shapes shapes, Attributes attributes = {}, int64_t index_limit = 1) {
    attributes.insert(op.defaults.begin(), op.defaults.end());
    return Case{&op, shapes, attributes, index_limit};
  };
  const Shape matrix{rows, columns}, row{columns}, column{rows, 1};
  const Shapes matrices(op.inputs.size(), matrix);
  const std::string& name = op.name;

  if (op.defaults.count("axes")) {
    return {call(matrices, {{"all_axes", true}}), call(matrices, {{"axes", Integers{0}}}),
            call(matrices, {{"axes", Integers{1}}})};
  }
  if (name == "Softmax" || name == "LogSoftmax") {
    return {call(matrices), call(matrices, {{"axis", int64_t{0}}})};
  }
  if (name == "Matmul") {
    return {call({matrix, {columns, rows}}), call({matrix, matrix}, {{"transpose_a", true}}),
            call({{2, 1, 7, columns}, {3, 5, columns}}, {{"transpose_b", true}})};
  }
  if (name == "Dense") {
    std::vector<Case> all;
    for (std::string activation :
         {"linear", "relu", "leaky_relu", "sigmoid", "tanh", "softplus", "silu", "gelu"}) {
      all.push_back(call({{rows, 9}, {9, columns}, row}, {{"activation", activation}}));
    }
    return all;
  }
  if (name == "Network") {
    const auto network = [&](const Integers& widths, const std::string& activations, bool saves) {
      Shapes shapes{{rows, widths[0]}};
      for (size_t i = 1; i < widths.size(); ++i) {
        shapes.insert(shapes.end(), {{widths[i - 1], widths[i]}, {widths[i]}});
      }
      return call(shapes, {{"activations", activations}, {"saves", saves}});
    };
    return {network({3, 20, 17, 1}, "tanh,relu,sigmoid", true),
            network({5, 2, 4}, "silu,relu", true), network({1, 128, 9}, "gelu,tanh", false)};
  }
  if (name == "Mlp") {
    const auto network = [&](const Integers& widths, const std::string& activation,
                             int64_t parts = 1) {
      int64_t count = 0;
      for (size_t i = 1; i < widths.size(); ++i) count += (widths[i - 1] + 1) * widths[i];
      return call({{parts * rows, widths[0]}, {count}},
                  {{"widths", widths}, {"activation", activation}, {"parts", parts}});
    };
    return {network({2, 7, 5, 1}, "tanh", 2), network({2, 7, 5, 1}, "tanh", 4),
            network({3, 20, 17, 1}, "tanh"), network({1, 128, 9}, "gelu"),
            network({5, 2, 4}, "linear")};
  }
  if (name == "Gather") {
    return {call({matrix, {rows}, {}}, {}, rows),
            call({matrix, matrix, {}},
                 {{"axis", int64_t{1}}, {"batch_dims", int64_t{1}}, {"fill", true}}, columns + 3)};
  }
  if (name == "ScatterAdd") {
    return {call({matrix, {rows}, {5}}, {}, 5),
            call({{9, columns}, {9}, {5}}, {{"drop", true}}, 7)};
  }
  if (name == "SparseSoftmaxCrossEntropy") return {call({{rows}, matrix}, {}, columns)};
  if (name == "Outer") return {call({{rows}, row})};
  if (name == "BroadcastLike") return {call({row, matrix})};
  if (name == "SoftmaxCrossEntropy" || op.inputs.size() == 1) return {call(matrices)};

  Shapes broadcasting{matrix, row, column};
  broadcasting.resize(op.inputs.size());
  return {call(matrices), call(broadcasting)};
}

}  // namespace

std::vector<Case> cases(int64_t rows, int64_t columns) {
  std::vector<Case> all;
  for (const Op& op : all_ops()) {
    if (op.defaults.count("skip")) continue;
    for (const Case& one : cases_of(op, rows, columns)) all.push_back(one);
  }
  return all;
}

std::vector<Case> random_cases(int count_per_op) {
  std::mt19937 random(0);
  const auto below = [&](int limit) { return static_cast<int64_t>(random() % limit); };
  const auto shape = [&] {
    Shape shape;
    for (int64_t rank = below(4); rank > 0; --rank) shape.push_back(below(4));
    return shape;
  };
  std::vector<Case> all;
  for (const Op& op : all_ops()) {
    for (int i = 0; i < count_per_op; ++i) {
      Case one{&op, {}, op.defaults, 1 + below(4)};
      const Shape usual = shape();
      for (const Port& input : op.inputs) {
        one.shapes.push_back(input.role == Role::kSize ? Shape{below(4)}
                             : below(3) > 0            ? usual
                                                       : shape());
      }
      for (auto& [name, value] : one.attributes) {
        if (std::holds_alternative<bool>(value)) value = below(2) == 1;
        if (std::holds_alternative<int64_t>(value)) value = below(5) - 2;
        if (std::holds_alternative<Integers>(value)) value = Integers(below(2), below(5) - 2);
      }
      all.push_back(one);
    }
  }
  return all;
}

}  // namespace gs::check
