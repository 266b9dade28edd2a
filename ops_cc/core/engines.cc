#include "core/engines.h"

#include <new>
#include <utility>

namespace gs {
namespace {

constexpr int64_t kTileElements = 16384;

// The order in which a job visits the elements of a shape, as its axes from outermost to innermost.
struct Walk {
  Shape space, axes;
  int64_t outer = 1, length = 1, inner = 1;

  // The axes that `kept` lacks go in the middle. With `keep_inner`, the kept axes that follow them
  // in memory stay innermost; otherwise all the kept axes go first.
  Walk(const Shape& space, const Shape& kept, bool keep_inner = true) : space(space) {
    const Shape dims = kept.padded(space.rank());
    int split = space.rank();
    while (keep_inner && split > 0 && dims[split - 1] == space[split - 1]) --split;
    const auto visit = [&](int axis, int64_t& extent) {
      axes.push_back(axis);
      extent *= space[axis];
    };
    for (int axis = 0; axis < split; ++axis) {
      if (dims[axis] == space[axis]) visit(axis, outer);
    }
    for (int axis = 0; axis < split; ++axis) {
      if (dims[axis] != space[axis]) visit(axis, length);
    }
    for (int axis = split; axis < space.rank(); ++axis) visit(axis, inner);
  }

  Indexer indexer(const Shape& operand) const {
    Shape strides = operand.padded(space.rank());
    int64_t dense = 1;
    for (int axis = space.rank() - 1; axis >= 0; --axis) {
      const int64_t dim = strides[axis];
      strides[axis] = dim == 1 ? 0 : dense;
      dense *= dim;
    }
    Indexer at;
    at.sizes[0] = at.strides[0] = 1;
    for (int i = axes.rank() - 1; i >= 0; --i) {
      const int64_t size = space[axes[i]], stride = strides[axes[i]];
      if (size == 1) continue;
      int last = at.rank - 1;
      if (at.sizes[last] > 1 && stride == at.sizes[last] * at.strides[last]) {
        at.sizes[last] *= size;
        continue;
      }
      if (at.sizes[last] > 1) last = at.rank++;
      at.sizes[last] = size;
      at.strides[last] = stride;
    }
    return at;
  }

  void describe(const Inputs& inputs, DType result, Operands& operands) const {
    operands.compute = compute_type(result);
    for (const auto& [tensor, constant] : inputs) {
      Operand& operand = operands.items[operands.count++];
      operand.data = tensor ? tensor->data : nullptr;
      operand.constant = constant;
      operand.dtype = tensor ? tensor->dtype : result;
      operand.at = indexer(tensor ? tensor->shape : Shape{});
      if (operand.dtype == DType::kFloat64) operands.compute = DType::kFloat64;
    }
  }
};

Matrices matrices(const Factor& factor, const Walk& batches) {
  const int64_t width = factor.tensor.shape[-1];
  return {factor.tensor.data, factor.tensor.dtype, factor.transposed ? 1 : width,
          factor.transposed ? width : 1, batches.indexer(factor.tensor.shape.before(-2))};
}

bool is_dense(const Indexer& at) { return at.rank == 1 && at.strides[0] == 1; }
bool is_shared(const Indexer& at) { return at.rank == 1 && at.strides[0] == 0; }

ProductJob plan_product(const Device& device, const Factor& a, const Factor& b, const Tensor& c) {
  const Shape& out = c.shape;
  const Walk walk(broadcast(a.tensor.shape.before(-2), b.tensor.shape.before(-2)), out.before(-2),
                  /*keep_inner=*/false);
  ProductJob job;
  job.dtype = c.dtype;
  job.a = matrices(a, walk);
  job.b = matrices(b, walk);
  job.batches = walk.outer;
  job.terms = walk.length;
  job.m = out[-2];
  job.n = out[-1];
  job.k = a.tensor.shape[a.transposed ? -2 : -1];

  // Matrices that lie end to end along m, or along k, are one larger matrix.
  if (job.terms == 1 && !a.transposed && is_dense(job.a.matrix) && is_shared(job.b.matrix)) {
    job.m *= std::exchange(job.batches, 1);
  } else if (job.batches == 1 && a.transposed && !b.transposed && is_dense(job.a.matrix) &&
             is_dense(job.b.matrix)) {
    job.k *= std::exchange(job.terms, 1);
  }

  const int64_t depth = job.terms * job.k;
  job.segment_depth = ceil_div(depth, device.segments_for(job));
  job.segments = ceil_div(depth, job.segment_depth);
  return job;
}

}  // namespace

Tensor allocate(Device& device, DType dtype, const Shape& shape) {
  if (shape.size() > kMaxElements) throw std::bad_alloc();
  std::shared_ptr<void> memory = device.allocate(shape.size() * size_of(dtype));
  return {memory.get(), dtype, shape, memory};
}

Tensor scratch(Device& device, DType dtype, const Shape& shape) {
  return allocate(device, compute_type(dtype), shape);
}

Tensor workspace_for(Device& device, const Tensor& out) {
  return out.dtype == compute_type(out.dtype) ? out : scratch(device, out.dtype, out.shape);
}

void finish(Device& device, const Tensor& workspace, const Tensor& out) {
  if (workspace.data != out.data) assign(device, workspace, out);
}

Tensor promoted(Device& device, const Tensor& tensor) {
  const Tensor copy = workspace_for(device, tensor);
  finish(device, tensor, copy);
  return copy;
}

Tensor operand_for(Device& device, const Tensor& tensor) {
  return device.takes_halves() ? tensor : promoted(device, tensor);
}

Tensor result_for(Device& device, const Tensor& out) {
  return device.takes_halves() ? out : workspace_for(device, out);
}

void map(Device& device, const Inputs& inputs, const std::vector<Output>& outputs) {
  if (outputs.empty() || outputs[0].tensor.size() == 0) return;
  const Tensor& first = outputs[0].tensor;
  MapJob job;
  job.size = first.size();
  Walk(first.shape, first.shape).describe(inputs, first.dtype, job.operands);
  for (const auto& [formula, tensor] : outputs) {
    job.results[job.result_count++] = {formula, tensor.data, tensor.dtype};
  }
  device.map(job);
}

void reduce(Device& device, Fold fold, const Inputs& inputs, const Output& out, double divisor) {
  if (out.tensor.size() == 0) return;
  Shape space = out.tensor.shape;
  for (const Input& input : inputs) {
    if (input.tensor) space = broadcast(space, input.tensor->shape);
  }
  if (space.size() == 0) return assign(device, identity_of(fold) / divisor, out.tensor);
  const Walk walk(space, out.tensor.shape);
  if (walk.length == 1 && divisor == 1) {
    return map(device, inputs, {{out.formula, out.tensor.reshaped(space)}});
  }
  ReduceJob job;
  walk.describe(inputs, out.tensor.dtype, job.operands);
  job.outer = walk.outer;
  job.length = walk.length;
  job.inner = walk.inner;
  job.fold = fold;
  job.divisor = divisor;
  job.result = {out.formula, out.tensor.data, out.tensor.dtype};
  device.reduce(job);
}

ReduceJob second_pass(const ReduceJob& first, const void* partial, int64_t segments) {
  ReduceJob job = first;
  const Shape flat{first.outer * segments * first.inner};
  job.operands.count = 1;
  job.operands.items[0] = {partial, 0, first.operands.compute, Walk(flat, flat).indexer(flat)};
  job.length = segments;
  job.result.formula = kIdentity;
  return job;
}

void multiply(Device& device, const Factor& a, const Factor& b, const Tensor& out,
              const Epilogue& epilogue) {
  if (out.size() == 0) return;
  const Tensor y = result_for(device, out);
  const Tensor z = epilogue.preactivation ? result_for(device, *epilogue.preactivation) : y;
  const auto separate_epilogue = [&] {
    if (epilogue.bias) map<math::Add>(device, {z, *epilogue.bias}, z);
    if (epilogue.activation != kIdentity) map(device, {z}, {{epilogue.activation, y}});
  };

  if (a.tensor.size() == 0 || b.tensor.size() == 0) {
    assign(device, 0.0, z);
    separate_epilogue();
  } else {
    const Factor left{operand_for(device, a.tensor), a.transposed};
    const Factor right{operand_for(device, b.tensor), b.transposed};
    ProductJob job = plan_product(device, left, right, z);
    if (job.segments > 1) {
      const Tensor partial = scratch(device, z.dtype, {job.batches, job.segments, job.m * job.n});
      job.c = partial.data;
      job.dtype = partial.dtype;
      device.multiply(job);
      reduce(device, Fold::kSum, {partial}, z.reshaped({job.batches, 1, job.m * job.n}));
      separate_epilogue();
    } else {
      const Tensor bias = epilogue.bias ? operand_for(device, *epilogue.bias) : Tensor{};
      job.c = z.data;
      job.bias = bias.data;
      job.activation = epilogue.activation;
      job.activated = y.data;
      device.multiply(job);
    }
  }
  if (epilogue.preactivation) finish(device, z, *epilogue.preactivation);
  finish(device, y, out);
}

Indexer batch_indexer(const Shape& whole, const Shape& part) {
  return Walk(whole, whole).indexer(part);
}

Tiling::Tiling(Device& device, int64_t rows, int64_t row_size, int64_t min_rows)
    : device_(device), rows_(rows), rows_per_tile_(std::max<int64_t>(rows, 1)) {
  // A row too long for the cache is better shared among the threads.
  if (device.prefers_tiles() && row_size > 0 && row_size <= 4 * kTileElements) {
    rows_per_tile_ = even_share(rows, std::max(min_rows, ceil_div(kTileElements, row_size)));
  }
}

void Tiling::run(const std::function<void(Device&, const Tile&)>& task) const {
  if (count() <= 1) return task(device_, {0, 0, rows_});
  device_.run_tasks(count(), [&](Device& device, int64_t i) {
    task(device, {i, i * rows_per_tile_, std::min(rows_, (i + 1) * rows_per_tile_)});
  });
}

}  // namespace gs
