// The commands of a plan that hand whole buffers to an engine: sorts, factorings, solves and draws.
#include "core/error.h"
#include "core/nests.h"

namespace gs {
namespace {

void require(bool holds) {
  if (!holds) reject("the plan of the compiled code is damaged: a routine has the wrong buffers");
}

void sort(Device& device, const Tensor& keys, const Tensor& order) {
  require(keys.shape == order.shape && order.dtype == DType::kInt64);
  require(keys.dtype == DType::kInt64 || keys.dtype >= DType::kFloat32);
  const int64_t length = keys.shape[-1];
  if (length > UINT32_MAX) reject("cannot sort ", length, " values; the limit is 2**32 - 1");
  device.sort({keys, keys.size() / length, length, static_cast<int64_t*>(order.data)});
}

// The batch of a tensor that must end in matrices like these.
Shape batch_of(const Tensor& x, DType dtype, int64_t rows, int64_t columns) {
  require(x.dtype == dtype && dtype >= DType::kFloat32);
  require(x.shape.rank() > 1 && x.shape.from(-2) == Shape{rows, columns});
  return x.shape.before(-2);
}

void factor(Device& device, bool is_cholesky, const Tensor& a, const Tensor& factors) {
  const int64_t n = a.shape[-1];
  const Shape batch = batch_of(a, a.dtype, n, n);
  require(n > 1 && batch == batch_of(factors, a.dtype, is_cholesky ? n : n + 2, n));
  device.factor({a.dtype, is_cholesky, batch.size(), n, a.data, factors.data});
}

void solve(Device& device, SolveJob::Form form, bool transposed, const Tensor& a, const Tensor& b,
           const Tensor& x) {
  const int64_t n = a.shape[-1], columns = x.shape[-1];
  const Shape batch = batch_of(x, x.dtype, n, columns);
  const auto indexer = [&](const Shape& own) {
    require(broadcastable(batch, own) && broadcast(batch, own) == batch);
    return batch_indexer(batch, own);
  };
  device.solve({x.dtype, form, transposed, batch.size(), n, columns, a.data, b.data,
                indexer(batch_of(a, x.dtype, form == SolveJob::Form::kLu ? n + 2 : n, n)),
                indexer(batch_of(b, x.dtype, n, columns)), x.data});
}

// A seed comes before the parameters, but for a slope.
void draw(Device& device, DrawJob::Kind kind, const Tensors& operands, const Tensor& result) {
  const bool has_seed = kind != DrawJob::Kind::kGammaSlope;
  const size_t count = kind < DrawJob::Kind::kBinomial32 ? 1 : 2;
  require(operands.size() == has_seed + count);
  const Tensor &seed = operands[0], &first = operands[has_seed], &last = operands.back();
  require(!has_seed || (seed.dtype == DType::kInt64 && seed.size() == 2));
  require(first.dtype >= DType::kFloat32 && first.dtype == last.dtype && first.shape == last.shape);
  const bool gives_integers = result.dtype == DType::kInt64;
  require((gives_integers || result.dtype == first.dtype) && first.size() > 0);
  device.draw({kind,
               first.dtype,
               result.size() / first.size(),
               first.size(),
               static_cast<const int64_t*>(seed.data),
               {first.data, last.data},
               gives_integers,
               result.data});
}

}  // namespace

Nests::Routine Nests::read_routine(const Plan::Record& record) const {
  Routine routine{record["name"].choice<Routine::Name>(
                      {"sort", "cholesky", "lu", "solve_lower", "solve_upper", "solve_lu", "gamma",
                       "poisson", "binomial32", "binomial64", "gamma_slope"}),
                  record["transposed"].flag(),
                  {}};
  for (const auto& item : record["buffers"].list(4)) {
    const Plan::Value field = record["shape" + std::to_string(routine.tensors.size())];
    routine.tensors.emplace_back(item.index(buffers_.size()), rules_.read_dimensions(field));
    if (routine.tensors.back().second.empty()) field.refuse();
  }
  require(routine.tensors.size() >= (routine.name < Routine::Name::kSolveLower ? 2u : 3u));
  return routine;
}

void Nests::run_routine(Device& device, const Routine& routine, const Lengths& lengths,
                        const Tensors& buffers) {
  using Name = Routine::Name;
  using Form = SolveJob::Form;
  const auto tensor = [&](int i) -> Tensor {
    const auto& [number, dimensions] = routine.tensors[i];
    const Tensor view{buffers[number].data, buffers[number].dtype, shape_of(dimensions, lengths)};
    require(view.size() <= buffers[number].size());
    return view;
  };
  const Name name = routine.name;
  const Tensor result = tensor(0);
  if (result.size() == 0) return;
  if (name == Name::kSort) return sort(device, tensor(1), result);
  if (name < Name::kSolveLower) return factor(device, name == Name::kCholesky, tensor(1), result);
  if (name >= Name::kFirstDraw) {
    Tensors operands;
    for (size_t i = 1; i < routine.tensors.size(); ++i) operands.push_back(tensor(i));
    const int kind = static_cast<int>(name) - static_cast<int>(Name::kFirstDraw);
    return draw(device, static_cast<DrawJob::Kind>(kind), operands, result);
  }
  const Form form = name == Name::kSolveLower   ? Form::kLower
                    : name == Name::kSolveUpper ? Form::kUpper
                                                : Form::kLu;
  solve(device, form, routine.transposed, tensor(1), tensor(2), result);
}

}  // namespace gs
