#include "core/lengths.h"

#include <cmath>

namespace gs {
namespace {

// The elements of a tape that stays in the cache.
constexpr double kTapeElements = 1 << 20;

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

// With the root of the steps, the tape and the checkpoints are of one size, and their sum is least.
int64_t chunk_length(const Dimensions& terms, int64_t stretch, const Lengths& lengths) {
  double state = 1;
  for (size_t i = 1; i < terms.size(); ++i)
    state *= std::max<int64_t>(length_of(terms[i], lengths), 1);
  const double steps = std::max<int64_t>(length_of(terms[0], lengths), 1);
  return std::min(steps, std::max(std::ceil(std::sqrt(steps)), kTapeElements * stretch / state));
}

}  // namespace

LengthRules::LengthRules(const Plan& plan) {
  for (const auto& length : plan.all("length")) {
    bounds_.push_back({length["least"].integer(), length["most"].integer()});
  }
  for (const auto& record : plan.all("counter")) {
    const Dimension counter = read_dimension(record["length"]);
    if (counter.is_fixed) record["length"].refuse();
    counters_.push_back(counter.value);
  }
  for (const auto& record : plan.all("relation")) {
    Dimensions terms;
    for (const auto& item : record["terms"].list(SIZE_MAX)) terms.push_back(read_dimension(item));
    const auto kind = record["kind"].choice<Relation::Kind>({"sum", "product", "chunk"});
    if (kind == Relation::Kind::kChunk && terms.empty()) record["terms"].refuse();
    relations_.push_back({kind, read_dimension(record["result"]), std::move(terms),
                          read_dimensions(record["divisors"]),
                          record["offset"].integer(-INT64_MAX, 0)});
  }
}

Dimension LengthRules::read_dimension(const Plan::Value& item) const {
  const bool is_fixed = item.text()[0] != 'n';
  return {is_fixed, is_fixed ? item.integer() : item.after(1).index(bounds_.size())};
}

Dimensions LengthRules::read_dimensions(const Plan::Value& field, size_t most) const {
  Dimensions dimensions;
  for (const Plan::Value& item : field.list(most)) dimensions.push_back(read_dimension(item));
  return dimensions;
}

int64_t LengthRules::read_counter(const Plan::Value& item) const {
  const auto [is_fixed, number] = read_dimension(item);
  if (is_fixed || !std::count(counters_.begin(), counters_.end(), number)) item.refuse();
  return number;
}

Lengths LengthRules::at_first() const {
  Lengths lengths(bounds_.size(), kUnknown);
  for (int64_t counter : counters_) lengths[counter] = 0;
  return lengths;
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
  const bool is_product = relation.kind == Relation::Kind::kProduct;
  const auto total = combined(relation.terms, lengths, is_product);
  const auto divisor = combined(relation.divisors, lengths, true);
  if (!total || !divisor) return false;
  if (*total == kUnknown || *divisor == kUnknown) return true;
  if (relation.kind == Relation::Kind::kChunk) {
    return bind(relation.result, chunk_length(relation.terms, *divisor, lengths), lengths);
  }
  const int64_t dividend = *total + relation.offset;
  if (*divisor == 0) return is_product && dividend == 0;
  if (dividend < 0 || (is_product && dividend % *divisor != 0)) return false;
  return bind(relation.result, dividend / *divisor, lengths);
}

bool LengthRules::derive(Lengths& lengths) const {
  return std::all_of(relations_.begin(), relations_.end(),
                     [&](const Relation& relation) { return derive(relation, lengths); });
}

}  // namespace gs
