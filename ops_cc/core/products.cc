// The commands of a plan that hold products and contractions: one alone, and many in strips.
#include "core/error.h"
#include "core/nests.h"

namespace gs {

namespace {

// Fewer images than this leave threads idle.
constexpr int64_t kLeastLongRows = 4;
// Past so many weights in a layer, and so many for each row, a strip would wait to read them all.
constexpr int64_t kMaxWeights = 1 << 18, kWeightsForARow = 1 << 13;
// In elements, of all segments together.
constexpr int64_t kMaxCopiedTotals = 1 << 22;

// Each panel that a contraction packs should meet a few tiles, so a strip needs so many rows.
int64_t least_rows_for(const ContractedAxes& axes, size_t row_axis) {
  const auto owners = [](const ContractedAxis& axis) {
    return std::tuple(axis.result != 0, axis.left != 0, axis.right != 0);
  };
  if (owners(axes[row_axis]) == std::tuple(true, true, true)) return 1;
  int64_t alike = 1;
  for (const ContractedAxis& axis : axes) {
    if (owners(axis) == owners(axes[row_axis])) alike *= std::max<int64_t>(axis.length, 1);
  }
  return ceil_div(kStripRows, alike);
}

// The elements that contractions go through: those that belong to rows, and those that each strip
// would go through again.
struct Traffic {
  double by_rows = 0, shared = 0;

  void add(const ContractedAxes& axes, size_t row_axis) {
    for (const auto stride :
         {&ContractedAxis::result, &ContractedAxis::left, &ContractedAxis::right}) {
      double span = 1;
      for (const ContractedAxis& axis : axes) span += (axis.length - 1.0) * (axis.*stride);
      (axes[row_axis].*stride ? by_rows : shared) += span;
    }
  }
};

// Fewer would give the segments too many copies of their totals.
int64_t least_segment_rows(int64_t rows, int64_t totals, int64_t most_segments) {
  return rows / std::clamp<int64_t>(kMaxCopiedTotals / (totals + 1), 4, most_segments);
}

// As `segment_rows_for`, where each row takes so many products and adds to so many totals.
int64_t segment_rows_of_contractions(const StripsJob& job, double products, int64_t totals) {
  const double worth_a_task = std::max<double>(1 << 20, 512 * totals) / std::max(products, 1.0);
  const int64_t least =
      std::min<double>(std::max<double>(worth_a_task, job.least_strip_rows), job.rows / 2);
  return even_share(job.rows,
                    std::max<int64_t>({least, least_segment_rows(job.rows, totals, 16), 1}));
}

void describe_matrix(const void* data, DType dtype, int64_t rows, int64_t columns,
                     bool is_transposed, Matrices& side) {
  side.data = data, side.dtype = dtype;
  side.row_stride = is_transposed ? 1 : columns, side.column_stride = is_transposed ? rows : 1;
  side.matrix.sizes[0] = 1, side.matrix.strides[0] = 0;
}

}  // namespace

std::vector<int64_t> Nests::read_factors(const Plan::Value& field) const {
  std::vector<int64_t> numbers;
  for (const auto& item : field.list(Frame::kMaxBuffers)) {
    numbers.push_back(item.index(buffers_.size()));
    const DType dtype = buffers_[numbers.back()].dtype;
    if (dtype < DType::kFloat32 || dtype != buffers_[numbers[0]].dtype) item.refuse();
  }
  if (numbers.size() < 3) field.refuse();
  return numbers;
}

Nests::Contraction::Axis Nests::read_axis(const Plan::Record& record) const {
  const auto stride = [&](const char* field) { return rules_.read_dimensions(record[field]); };
  return {rules_.read_dimension(record["length"]), stride("result"), stride("left"),
          stride("right")};
}

ContractedAxes Nests::Contraction::at(const Lengths& lengths) const {
  const auto product = [&](const Dimensions& factors) { return shape_of(factors, lengths).size(); };
  ContractedAxes found;
  for (const auto& [length, result, left, right] : axes) {
    found.push_back({length_of(length, lengths), product(result), product(left), product(right)});
  }
  return found;
}

size_t Nests::Contraction::axis_of(int64_t counter) const {
  const auto found = std::find_if(axes.begin(), axes.end(), [&](const Axis& axis) {
    return !axis.length.is_fixed && axis.length.value == counter;
  });
  if (found == axes.end()) reject("the plan of the compiled code is damaged: no rows");
  return found - axes.begin();
}

Nests::Product Nests::read_product(const Plan::Record& record) const {
  Product product{rules_.read_dimensions(record["lengths"]), read_factors(record["buffers"]),
                  record["transpose_a"].flag(), record["transpose_b"].flag(),
                  record["accumulates"].flag()};
  const size_t count = product.buffers.size();
  if (count > 4 && count % 2 == 0) record["buffers"].refuse();
  if (product.lengths.size() != 3) record["lengths"].refuse();
  return product;
}

void Nests::run_product(Device& device, const Product& product, const Lengths& lengths,
                        const Tensors& buffers) {
  const auto length = [&](int i) { return length_of(product.lengths[i], lengths); };
  const int64_t m = length(0), k = length(1), n = length(2),
                terms = (product.buffers.size() - 1) / 2;
  // To plan a product of tensors takes longer than a small one does.
  if (terms == 1 && !product.accumulates && m > 0 && k > 0 && n > 0) {
    const auto data = [&](int i) { return buffers[product.buffers[i]].data; };
    ProductJob job;
    job.dtype = buffers[product.buffers[0]].dtype;
    describe_matrix(data(1), job.dtype, m, k, product.transpose_a, job.a);
    describe_matrix(data(2), job.dtype, k, n, product.transpose_b, job.b);
    job.batches = job.terms = job.segments = 1;
    job.m = m, job.n = n, job.k = job.segment_depth = k;
    job.c = job.activated = data(0);
    if (product.buffers.size() == 4) job.bias = data(3);
    if (device.segments_for(job) == 1) return device.multiply(job);
  }
  // With no owner, whose count of references would take a small product a tenth of its time.
  const auto tensor = [&](int i, const Shape& shape) -> Tensor {
    return {buffers[product.buffers[i]].data, buffers[product.buffers[i]].dtype, shape};
  };
  const auto factor = [&](int i, int64_t rows, int64_t columns, bool transposed) -> Factor {
    return {tensor(i, transposed ? Shape{columns, rows} : Shape{rows, columns}), transposed};
  };
  const Tensor result = tensor(0, {1, m, n});
  const int64_t parts = terms + product.accumulates;
  const Tensor partial = parts == 1 ? result : scratch(device, result.dtype, {parts, m, n});
  if (product.accumulates)
    device.fill(partial.rows(terms, parts).data, result.data, result.bytes());
  Epilogue epilogue;
  if (product.buffers.size() == 4) epilogue.bias = tensor(3, {n});
  for (int64_t i = 0; i < terms; ++i) {
    multiply(device, factor(2 * i + 1, m, k, product.transpose_a),
             factor(2 * i + 2, k, n, product.transpose_b), partial.rows(i, i + 1).reshaped({m, n}),
             epilogue);
  }
  if (parts > 1) reduce(device, Fold::kSum, {partial}, result);
}

bool Nests::runs_whole(size_t command, const Lengths& lengths) const {
  const Strips& strips = std::get<Strips>(commands_[command]);
  const int64_t rows = length_of(strips.rows, lengths);
  bool has_repeat = false, is_wide = false;
  Lengths of_all_rows = lengths;
  of_all_rows[strips.counter] = rows;
  std::optional<Traffic> traffic;
  for (size_t i = command; i < strips.end; ++i) {
    if (const auto* contraction = std::get_if<Contraction>(&commands_[i])) {
      if (!traffic) traffic.emplace();
      traffic->add(contraction->at(of_all_rows), contraction->axis_of(strips.counter));
    }
    has_repeat |= std::holds_alternative<Repeat>(commands_[i]);
    if (const auto* product = std::get_if<Product>(&commands_[i])) {
      const auto length = [&](int k) { return length_of(product->lengths[k], lengths); };
      is_wide |=
          length(!product->transpose_a) * length(2) > std::max(kMaxWeights, kWeightsForARow * rows);
    }
  }
  if (traffic) return rows < kLeastLongRows || 2 * traffic->shared > traffic->by_rows;
  return is_wide && !has_repeat;
}

StripsJob Nests::strips_job(size_t command, Lengths lengths, const Tensors& buffers) const {
  using Role = StripsJob::Role;
  const Strips& strips = std::get<Strips>(commands_[command]);
  const auto body = commands_.begin() + command + 1, end = commands_.begin() + strips.end;
  StripsJob job;
  job.counter = strips.counter, job.first = strips.first;
  job.rows = length_of(strips.rows, lengths);

  const auto size_of_strip = [&](const Dimensions& dimensions) -> StripsJob::Size {
    lengths[job.counter] = 0;
    const int64_t fixed = shape_of(dimensions, lengths).size();
    lengths[job.counter] = 1;
    return {fixed, shape_of(dimensions, lengths).size() - fixed};
  };
  for (const Tensor& buffer : buffers) job.buffers.push_back({Role::kShared, buffer.data, 0});
  const auto note_private = [&](int64_t i) {
    if (buffers[i].size() > 0) return;  // Outside strips, a private one has no rows.
    const int64_t elements = size_of_strip(buffers_[i].dimensions).each_row;
    if (elements > 0)
      job.buffers[i] = {Role::kPrivate, nullptr, elements * size_of(buffers[i].dtype)};
  };
  for (const int64_t i : strips.totals)
    job.buffers[i] = {Role::kTotal, buffers[i].data, buffers[i].bytes()};
  int64_t weights = 0;
  bool repeats = false;
  // Of each row, in contractions.
  std::optional<double> products;
  job.least_strip_rows = 1;
  for (auto step = body; step < end; ++step) {
    if (const auto* nest = std::get_if<Nest>(&*step)) {
      StripsJob::Nest own{
          {}, nest->lengths, nest->code, size_of_strip(nest->grid), size_of_strip(nest->sweep)};
      for (const Slot& slot : nest->slots) own.buffers.push_back(slot.buffer);
      std::for_each(own.buffers.begin(), own.buffers.end(), note_private);
      job.steps.push_back(std::move(own));
    } else if (const auto* product = std::get_if<Product>(&*step)) {
      const auto& [shape, used, sums_rows, transposes_weights, accumulates] = *product;
      job.dtype = buffers[used[0]].dtype;
      std::for_each(used.begin(), used.end(), note_private);
      job.steps.push_back(StripsJob::Product{used, length_of(shape[!sums_rows], lengths),
                                             length_of(shape[2], lengths), sums_rows,
                                             transposes_weights, accumulates});
      weights += length_of(shape[!sums_rows], lengths) * length_of(shape[2], lengths);
      if (accumulates) job.buffers[used[0]].role = Role::kRunningTotal;
    } else if (const auto* contraction = std::get_if<Contraction>(&*step)) {
      const auto& used = contraction->buffers;
      job.dtype = buffers[used[0]].dtype;
      std::for_each(used.begin(), used.end(), note_private);
      const auto for_rows = [contraction, lengths, counter = job.counter](int64_t rows) {
        Lengths own = lengths;
        own[counter] = rows;
        return contraction->at(own);
      };
      const size_t row_axis = contraction->axis_of(job.counter);
      job.steps.push_back(
          StripsJob::Contraction{used, for_rows, row_axis, contraction->keeps_ties});
      const ContractedAxes of_a_row = for_rows(1);
      job.least_strip_rows = std::max(job.least_strip_rows, least_rows_for(of_a_row, row_axis));
      double count = 1;
      for (const ContractedAxis& axis : of_a_row) count *= axis.length;
      products = products.value_or(0) + count;
    } else {
      const Repeat& repeat = std::get<Repeat>(*step);
      const auto positions = [&repeat](const Lengths& own) { return repeat.positions(own); };
      job.steps.push_back(StripsJob::Repeat{repeat.counter, positions, repeat.end - command - 1});
      repeats = true;
    }
  }
  int64_t totals = 0;
  for (const int64_t i : strips.totals) totals += buffers[i].size();
  if (products) {
    job.segment_rows = segment_rows_of_contractions(job, *products + weights, totals);
  } else {
    job.least_strip_rows = 2 * kStripRows;
    job.segment_rows =
        repeats ? segment_rows_of_loop(job.rows) : segment_rows_for(job.rows, weights);
    job.segment_rows = std::max(job.segment_rows, least_segment_rows(job.rows, totals, INT64_MAX));
  }
  job.segments = ceil_div(job.rows, job.segment_rows);
  const size_t first_temporary = input_count_ + outputs_.size();
  std::vector<int64_t> row_bytes;
  for (size_t i = first_temporary; i < buffers.size(); ++i) {
    // A strip of any number of rows then starts on a line of the cache.
    const bool is_private = job.buffers[i].role == Role::kPrivate;
    row_bytes.push_back(round_up(job.buffers[i].bytes * is_private, products ? 64 : 1));
  }
  const std::vector<int64_t> starts = lay_out(row_bytes);
  for (size_t i = 0; i < row_bytes.size(); ++i) job.buffers[first_temporary + i].start = starts[i];
  job.private_row_bytes = starts.back();
  return job;
}

}  // namespace gs
