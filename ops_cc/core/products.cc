// The commands of a plan that hold matrix products: one alone, and many in strips.
#include "core/error.h"
#include "core/nests.h"

namespace gs {

Nests::Product Nests::read_product(const Plan::Record& record) const {
  Product product{rules_.read_dimensions(record["lengths"]),
                  {},
                  record["transpose_a"].flag(),
                  record["transpose_b"].flag()};
  for (const auto& item : record["buffers"].list(Frame::kMaxBuffers)) {
    product.buffers.push_back(item.index(buffers_.size()));
    const DType dtype = buffers_[product.buffers.back()].dtype;
    if (dtype < DType::kFloat32 || dtype != buffers_[product.buffers[0]].dtype) item.refuse();
  }
  const size_t count = product.buffers.size();
  if (count < 3 || (count > 4 && count % 2 == 0)) record["buffers"].refuse();
  if (product.lengths.size() != 3) record["lengths"].refuse();
  return product;
}

void Nests::run_product(Device& device, const Product& product, const Lengths& lengths,
                        const Tensors& buffers) {
  const auto length = [&](int i) { return length_of(product.lengths[i], lengths); };
  const int64_t m = length(0), k = length(1), n = length(2),
                terms = (product.buffers.size() - 1) / 2;
  const auto tensor = [&](int i, const Shape& shape) {
    return buffers[product.buffers[i]].reshaped(shape);
  };
  const auto factor = [&](int i, int64_t rows, int64_t columns, bool transposed) -> Factor {
    return {tensor(i, transposed ? Shape{columns, rows} : Shape{rows, columns}), transposed};
  };
  const Tensor result = tensor(0, {1, m, n});
  const Tensor partial = terms == 1 ? result : scratch(device, result.dtype, {terms, m, n});
  Epilogue epilogue;
  if (product.buffers.size() == 4) epilogue.bias = tensor(3, {n});
  for (int64_t i = 0; i < terms; ++i) {
    multiply(device, factor(2 * i + 1, m, k, product.transpose_a),
             factor(2 * i + 2, k, n, product.transpose_b), partial.rows(i, i + 1).reshaped({m, n}),
             epilogue);
  }
  if (terms > 1) reduce(device, Fold::kSum, {partial}, result);
}

// Each segment of the rows has totals of its own, and the engines merge those in order.
void Nests::run_strips(Device& device, size_t command, Lengths lengths, const Tensors& buffers,
                       Frame& frame) const {
  using Role = StripsJob::Role;
  const Strips& strips = std::get<Strips>(commands_[command]);
  StripsJob job;
  job.counter = strips.counter;
  job.rows = length_of(strips.rows, lengths);
  job.segment_rows = segment_rows_for(job.rows);
  job.segments = ceil_div(job.rows, job.segment_rows);

  const auto size_of_strip = [&](const Dimensions& dimensions) -> StripsJob::Size {
    lengths[job.counter] = 0;
    const int64_t fixed = shape_of(dimensions, lengths).size();
    lengths[job.counter] = 1;
    return {fixed, shape_of(dimensions, lengths).size() - fixed};
  };
  for (const Tensor& buffer : buffers) job.buffers.push_back({Role::kWhole, buffer.data, 0});
  const auto note_private = [&](int64_t i) {
    const int64_t elements = size_of_strip(buffers_[i].dimensions).each_row;
    if (elements > 0)
      job.buffers[i] = {Role::kPrivate, nullptr, elements * size_of(buffers[i].dtype)};
  };
  for (size_t i = command + 1; i < strips.end; ++i) {
    if (const auto* nest = std::get_if<Nest>(&commands_[i])) {
      for (const Slot& slot : nest->slots) note_private(slot.buffer);
    } else {
      for (const int64_t buffer : std::get<Product>(commands_[i]).buffers) note_private(buffer);
    }
  }
  const size_t first_temporary = input_count_ + outputs_.size();
  std::vector<int64_t> row_bytes;
  for (size_t i = first_temporary; i < buffers.size(); ++i)
    row_bytes.push_back(job.buffers[i].bytes);
  const std::vector<int64_t> starts = lay_out(row_bytes);
  for (size_t i = 0; i < row_bytes.size(); ++i) job.buffers[first_temporary + i].start = starts[i];
  job.private_row_bytes = starts.back();
  for (const int64_t i : strips.cut) {
    const int64_t bytes = buffers[i].size() * size_of(buffers[i].dtype);
    job.buffers[i] = {Role::kCut, buffers[i].data, bytes / std::max<int64_t>(job.rows, 1)};
  }
  std::vector<std::pair<Tensor, Tensor>> totals;
  const auto add_total = [&](int64_t i) {
    const Tensor whole = buffers[i].reshaped({buffers[i].size()});
    const Tensor copies =
        job.segments == 1 ? whole : scratch(device, whole.dtype, {job.segments, whole.size()});
    job.buffers[i] = {Role::kTotal, copies.data, whole.size() * size_of(whole.dtype)};
    if (job.segments != 1) totals.emplace_back(copies, whole);
  };

  while (++command < strips.end) {
    StripsJob::Step& step = job.steps.emplace_back();
    if (const auto* nest = std::get_if<Nest>(&commands_[command])) {
      step.code = nest->code;
      step.items = size_of_strip(nest->grid);
      step.sweep = size_of_strip(nest->sweep);
      for (const auto& [buffer, use] : nest->slots) {
        step.buffers.push_back(buffer);
        if (use == Use::kSum && job.buffers[buffer].role == Role::kWhole) add_total(buffer);
      }
      continue;
    }
    const Product& product = std::get<Product>(commands_[command]);
    job.dtype = buffers[product.buffers[0]].dtype;
    step.buffers = product.buffers;
    step.sums_rows = product.transpose_a;
    step.transposes_weights = product.transpose_b;
    step.inputs = length_of(product.lengths[step.sums_rows ? 0 : 1], lengths);
    step.outputs = length_of(product.lengths[2], lengths);
    if (step.sums_rows) add_total(product.buffers[0]);
  }
  if (job.rows > 0) device.run_strips(job, frame);
  for (const auto& [copies, whole] : totals) reduce(device, Fold::kSum, {copies}, whole);
}

}  // namespace gs
