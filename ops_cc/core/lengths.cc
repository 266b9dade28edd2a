#include "core/lengths.h"

namespace gs {
namespace {

int64_t length_of(Dimension dimension, const Lengths& lengths) {
  return dimension.is_fixed ? dimension.value : lengths[dimension.value];
}

// kUnknown if one of them is, and nothing if the result overflows.
std::optional<int64_t> combined(const Dimensions& dimensions, const Lengths& lengths,
                                bool multiply) {
  int64_t total = multiply;
  for (Dimension dimension : dimensions) {
    const int64_t length = length_of(dimension, lengths);
    if (length == kUnknown) return kUnknown;
    if (multiply ? __builtin_mul_overflow(total, length, &total)
                 : __builtin_add_overflow(total, length, &total)) {
      return std::nullopt;
    }
  }
  return total;
}

}  // namespace

Shape shape_of(const Dimensions& dimensions, const Lengths& lengths) {
  Shape shape;
  for (Dimension dimension : dimensions) shape.push_back(length_of(dimension, lengths));
  return shape;
}

LengthRules::LengthRules(const Plan& plan) {
  for (const auto& length : plan.all("length")) {
    bounds_.push_back({length["least"].integer(), length["most"].integer()});
  }
  for (const auto& record : plan.all("relation")) {
    Dimensions terms;
    for (const auto& item : record["terms"].list(SIZE_MAX)) terms.push_back(read_dimension(item));
    relations_.push_back({record["kind"].choice<bool>({"sum", "product"}),
                          read_dimension(record["result"]), std::move(terms),
                          read_dimensions(record["divisors"]),
                          record["offset"].integer(-INT64_MAX, 0)});
  }
}

Dimension LengthRules::read_dimension(const Plan::Value& item) const {
  const bool is_fixed = item.text()[0] != 'n';
  return {is_fixed, is_fixed ? item.integer() : item.after(1).index(bounds_.size())};
}

Dimensions LengthRules::read_dimensions(const Plan::Value& field) const {
  Dimensions dimensions;
  for (const Plan::Value& item : field.list(kMaxRank)) dimensions.push_back(read_dimension(item));
  return dimensions;
}

bool LengthRules::bind(Dimension dimension, int64_t length, Lengths& lengths) const {
  if (!compatible(length, length_of(dimension, lengths))) return false;
  if (dimension.is_fixed || length == kUnknown) return true;
  lengths[dimension.value] = length;
  return length >= bounds_[dimension.value].least && length <= bounds_[dimension.value].most;
}

bool LengthRules::bind(const Dimensions& dimensions, const Shape& shape, Lengths& lengths) const {
  if (shape.rank() != static_cast<int>(dimensions.size())) return false;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (!bind(dimensions[axis], shape[axis], lengths)) return false;
  }
  return true;
}

bool LengthRules::derive(const Relation& relation, Lengths& lengths) const {
  const auto total = combined(relation.terms, lengths, relation.is_product);
  const auto divisor = combined(relation.divisors, lengths, true);
  if (!total || !divisor) return false;
  if (*total == kUnknown || *divisor == kUnknown) return true;
  const int64_t dividend = *total + relation.offset;
  if (*divisor == 0) return relation.is_product && dividend == 0;
  if (dividend < 0 || (relation.is_product && dividend % *divisor != 0)) return false;
  return bind(relation.result, dividend / *divisor, lengths);
}

bool LengthRules::derive(Lengths& lengths) const {
  return std::all_of(relations_.begin(), relations_.end(),
                     [&](const Relation& relation) { return derive(relation, lengths); });
}

}  // namespace gs
