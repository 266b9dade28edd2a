#include "core/shape.h"

#include <ostream>

#include "core/error.h"

namespace gs {

void Shape::push_back(int64_t dim) {
  if (rank_ == kMaxRank) reject("tensors may have at most ", kMaxRank, " axes");
  dims_[rank_++] = dim;
}

Shape Shape::slice(int from, int to) const {
  Shape part;
  for (int axis = wrap(from); axis < wrap(to); ++axis) part.push_back(dims_[axis]);
  return part;
}

Shape Shape::padded(int rank) const {
  Shape ones;
  while (ones.rank() + rank_ < rank) ones.push_back(1);
  return ones + *this;
}

int64_t Shape::size() const {
  if (std::find(begin(), end(), 0) != end()) return 0;
  int64_t size = 1;
  for (int64_t dim : *this) {
    if (__builtin_mul_overflow(size, dim, &size)) reject("shape ", *this, " is too large");
  }
  return size;
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '(';
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (axis > 0) stream << ", ";
    shape[axis] == kUnknown ? stream << "None" : stream << shape[axis];
  }
  return stream << (shape.rank() == 1 ? ",)" : ")");
}

bool compatible(const Shape& a, const Shape& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](int64_t x, int64_t y) { return compatible(x, y); });
}

Shape merge(Shape a, const Shape& b) {
  for (int axis = 0; axis < a.rank(); ++axis) a[axis] = std::max(a[axis], b[axis]);
  return a;
}

bool broadcastable(const Shape& a, const Shape& b) {
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis) {
    if (a[axis] != 1 && b[axis] != 1 && !compatible(a[axis], b[axis])) return false;
  }
  return true;
}

Shape broadcast(const Shape& a, const Shape& b) {
  if (!broadcastable(a, b)) reject("shapes ", a, " and ", b, " do not broadcast");
  Shape joint = a.padded(b.rank());
  for (int axis = -b.rank(); axis < 0; ++axis) {
    if (b[axis] != 1) joint[axis] = joint[axis] == 1 ? b[axis] : std::max(joint[axis], b[axis]);
  }
  return joint;
}

int resolve_axis(int64_t axis, const Shape& shape) {
  if (axis < -shape.rank() || axis >= shape.rank()) {
    reject("axis ", axis, " is out of range for shape ", shape);
  }
  return axis < 0 ? axis + shape.rank() : axis;
}

}  // namespace gs
