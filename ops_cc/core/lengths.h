// The rules that the lengths of a call obey.
#pragma once

#include "core/dimensions.h"
#include "core/plan.h"

namespace gs {

// The records `length`, `counter` and `relation` of a plan.
class LengthRules {
 public:
  explicit LengthRules(const Plan& plan);

  Dimension read_dimension(const Plan::Value& item) const;
  Dimensions read_dimensions(const Plan::Value& field, size_t most = kMaxRank) const;
  // The number of a length that changes while the code runs.
  int64_t read_counter(const Plan::Value& item) const;
  // The counters are 0, and all others unknown.
  Lengths at_first() const;

  // Whether a tensor may have this shape. It fills in the lengths that this reveals.
  bool bind(const Dimensions& dimensions, const Shape& shape, Lengths& lengths) const;
  // Whether the relations can hold. It fills in the lengths that follow from the known ones.
  bool derive(Lengths& lengths) const;

 private:
  struct Bounds {
    int64_t least, most;
  };

  // A sum:     result = (the sum of the terms + offset) / the divisors' product, rounded down.
  // A product: result = the product of the terms / the divisors' product, with nothing left over.
  // A chunk:   result = how many of the first term's steps a tape holds, where the other terms
  //            multiply to the size of a step's row. The divisors make it so many times as long.
  struct Relation {
    enum class Kind { kSum, kProduct, kChunk } kind;
    Dimension result;
    Dimensions terms, divisors;
    int64_t offset;
  };

  bool bind(Dimension dimension, int64_t length, Lengths& lengths) const;
  bool derive(const Relation& relation, Lengths& lengths) const;

  std::vector<Bounds> bounds_;
  std::vector<int64_t> counters_;
  std::vector<Relation> relations_;
};

}  // namespace gs
