// Gather and ScatterAdd. Each is the other's gradient kernel.
#include "core/ops/indexing.h"

#include "core/op.h"

namespace gs {
namespace {

// How `indices` meets a table: which axes are batches, and which one is indexed.
struct Indexing {
  int batch_dims, axis;

  Indexing(const Shape& table, const Shape& indices, const Attributes& attributes)
      : batch_dims(count_batch_dims(indices, attributes)),
        axis(resolve_axis(attributes.get<int64_t>("axis"), table)) {
    if (axis < batch_dims) reject("axis ", axis, " is one of the ", batch_dims, " batch axes");
  }

  static int count_batch_dims(const Shape& indices, const Attributes& attributes) {
    const int64_t count = attributes.get<int64_t>("batch_dims");
    if (count < -indices.rank() || count > indices.rank()) {
      reject("batch_dims ", count, " is out of range for indices of shape ", indices);
    }
    return count < 0 ? count + indices.rank() : count;
  }

  Shape picks(const Shape& table, const Shape& indices) const {
    return indices.before(batch_dims) + table.slice(batch_dims, axis) + indices.from(batch_dims) +
           table.from(axis + 1);
  }

  IndexJob job(const Tensor& table, const Tensor& indices, const Tensor& picks) const {
    const Shape& shape = table.shape;
    return {shape.before(batch_dims).size(),
            shape.slice(batch_dims, axis).size(),
            shape[axis],
            indices.shape.from(batch_dims).size(),
            shape.from(axis + 1).size(),
            picks.dtype,
            indices.dtype,
            indices.data,
            table.data,
            picks.data};
  }
};

Shapes gather_shape(const Shapes& inputs, const Attributes& attributes) {
  const Shape &params = inputs[0], &indices = inputs[1];
  const Indexing indexing(params, indices, attributes);
  if (!compatible(params.before(indexing.batch_dims), indices.before(indexing.batch_dims))) {
    reject("params of shape ", params, " and indices of shape ", indices, " differ in their ",
           indexing.batch_dims, " batch axes");
  }
  if (inputs[2].rank() != 0) reject("fill_value must be a scalar, not of shape ", inputs[2]);
  return {indexing.picks(params, indices)};
}

void gather(Call& call) {
  const Tensor &params = call.inputs[0], &indices = call.inputs[1], &fill = call.inputs[2];
  const Indexing indexing(params.shape, indices.shape, call.attributes);
  if (!call.attributes.get<bool>("fill")) {
    check_indices(call.device, indices, params.shape[indexing.axis], "index");
  }
  const Tensor out = call.output(0);
  if (out.size() > 0) call.device.gather(indexing.job(params, indices, out), fill.data);
}

Shapes scatter_shape(const Shapes& inputs, const Attributes& attributes) {
  const Shape &updates = inputs[0], &indices = inputs[1];
  const auto mismatch = [&] {
    reject("updates of shape ", updates, " do not fit indices of shape ", indices, " at axis ",
           attributes.get<int64_t>("axis"));
  };
  const int index_axes = indices.rank() - Indexing::count_batch_dims(indices, attributes);
  const int rank = updates.rank() - index_axes + 1;
  const int64_t given_axis = attributes.get<int64_t>("axis");
  if (given_axis < -rank || given_axis >= rank) mismatch();
  const int axis = given_axis < 0 ? given_axis + rank : given_axis;
  const Shape table = updates.before(axis) + inputs[2] + updates.from(axis + index_axes);
  if (!compatible(Indexing(table, indices, attributes).picks(table, indices), updates)) mismatch();
  return {table};
}

void scatter_add(Call& call) {
  const Tensor &updates = call.inputs[0], &indices = call.inputs[1], out = call.output(0);
  const Indexing indexing(out.shape, indices.shape, call.attributes);
  if (!call.attributes.get<bool>("drop")) {
    check_indices(call.device, indices, out.shape[indexing.axis], "index");
  }
  const Tensor sums = workspace_for(call.device, out);
  assign(call.device, 0.0, sums);
  if (updates.size() > 0 && out.size() > 0) {
    call.device.scatter_add(indexing.job(sums, indices, operand_for(call.device, updates)));
  }
  finish(call.device, sums, out);
}

}  // namespace

void check_indices(Device& device, const Tensor& indices, int64_t size, const char* noun) {
  if (indices.size() == 0) return;
  if (const auto index = device.find_out_of_range(indices, size)) reject_index(noun, *index, size);
}

void reject_index(const char* noun, int64_t index, int64_t size) {
  reject(noun, " ", index, " is out of range [0, ", size, ")");
}

void add_indexing_ops(std::vector<Op>& ops) {
  const Port indices{"indices", Role::kIndex};
  // `sparse_gradient` speaks to the gradient function alone.
  ops.push_back({"Gather",
                 {"params", indices, "fill_value"},
                 {"result"},
                 {{"axis", int64_t{0}},
                  {"batch_dims", int64_t{0}},
                  {"fill", false},
                  {"sparse_gradient", false}},
                 gather_shape,
                 gather});
  ops.push_back({"ScatterAdd",
                 {"updates", indices, {"size", Role::kSize}},
                 {"result"},
                 {{"axis", int64_t{0}}, {"batch_dims", int64_t{0}}, {"drop", false}},
                 scatter_shape,
                 scatter_add,
                 /*scatters=*/true});
}

}  // namespace gs
