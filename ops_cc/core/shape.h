#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <vector>

#include "core/rounding.h"

namespace gs {

inline constexpr int kMaxRank = 32;
// More than any memory holds, and few enough that no count of bytes overflows.
inline constexpr int64_t kMaxElements = int64_t{1} << 56;

// A dimension that is not known yet. Only shape rules meet it, while a graph is traced.
inline constexpr int64_t kUnknown = -1;

class Shape {
 public:
  Shape() {}
  Shape(std::initializer_list<int64_t> dims) {
    for (int64_t dim : dims) push_back(dim);
  }
  // `Dims` is a range of int64.
  template <class Dims>
  static Shape of(const Dims& dims) {
    Shape shape;
    for (int64_t dim : dims) shape.push_back(dim);
    return shape;
  }
  Shape(const Shape& other) { *this = other; }
  Shape& operator=(const Shape& other) {
    rank_ = other.rank_;
    for (int axis = 0; axis < rank_; ++axis) dims_[axis] = other.dims_[axis];
    return *this;
  }

  int rank() const { return rank_; }
  const int64_t* begin() const { return dims_; }
  const int64_t* end() const { return dims_ + rank_; }
  void push_back(int64_t dim);

  // Negative axes count from the end, here and in the slices.
  int64_t operator[](int axis) const { return dims_[wrap(axis)]; }
  int64_t& operator[](int axis) { return dims_[wrap(axis)]; }
  Shape slice(int from, int to) const;
  Shape before(int axis) const { return slice(0, axis); }
  Shape from(int axis) const { return slice(axis, rank_); }

  // With leading ones, up to this rank.
  Shape padded(int rank) const;
  int64_t size() const;

  friend Shape operator+(Shape front, const Shape& back) {
    for (int64_t dim : back) front.push_back(dim);
    return front;
  }
  friend bool operator==(const Shape& a, const Shape& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }
  friend bool operator!=(const Shape& a, const Shape& b) { return !(a == b); }

 private:
  int wrap(int axis) const { return axis < 0 ? axis + rank_ : axis; }

  int rank_ = 0;
  int64_t dims_[kMaxRank];
};

using Shapes = std::vector<Shape>;

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

// Whether two dimensions or shapes are equal, or may still turn out so.
inline bool compatible(int64_t a, int64_t b) { return a == b || a == kUnknown || b == kUnknown; }
bool compatible(const Shape& a, const Shape& b);

// All that is known of two compatible shapes.
Shape merge(Shape a, const Shape& b);

bool broadcastable(const Shape& a, const Shape& b);
Shape broadcast(const Shape& a, const Shape& b);

// `axis` as a position in `shape`, from 0.
int resolve_axis(int64_t axis, const Shape& shape);

}  // namespace gs
