#include "cpu/contraction.h"

#include "cpu/device.h"
#include "cpu/panels.h"

namespace gs::cpu {
namespace {

// A panel stays in L1 while the rows of a block go past it.
constexpr int64_t kPanelBytes = 32 * 1024, kMaxDepth = 256;
// The height of any tile divides it.
constexpr int64_t kRowUnit = 36;

using Stride = int64_t ContractedAxis::*;

// Without axes of length 1, and with neighbours merged where each of these strides allows it.
ContractedAxes merged(const ContractedAxes& axes, std::initializer_list<Stride> strides) {
  ContractedAxes found;
  for (ContractedAxis axis : axes) {
    if (axis.length == 1) continue;
    const auto goes_on = [&](Stride stride) {
      return found.back().*stride == axis.length * axis.*stride;
    };
    if (!found.empty() && std::all_of(strides.begin(), strides.end(), goes_on)) {
      axis.length *= found.back().length;
      found.pop_back();
    }
    found.push_back(axis);
  }
  return found;
}

std::vector<int64_t> offsets_along(const ContractedAxes& axes, Stride stride) {
  int64_t count = 1, inner = 1;
  for (const ContractedAxis& axis : axes) count *= axis.length;
  std::vector<int64_t> offsets(count);
  for (auto axis = axes.rbegin(); count > 0 && axis != axes.rend(); inner *= axis++->length) {
    for (int64_t i = 1; i < axis->length; ++i) {
      const int64_t shift = i * (*axis.*stride);
      for (int64_t j = 0; j < inner; ++j) offsets[i * inner + j] = offsets[j] + shift;
    }
  }
  return offsets;
}

}  // namespace

template <class T>
Contractor<T>::Contractor(const Kernels<T>& kernels, ContractedAxes axes) : kernels_(kernels) {
  constexpr Stride kResult = &ContractedAxis::result, kLeft = &ContractedAxis::left,
                   kRight = &ContractedAxis::right;
  ContractedAxes kept, depth, batch, rows;
  for (const ContractedAxis& axis : axes) {
    if (axis.length == 0 && axis.result) return;
    (axis.result ? kept : depth).push_back(axis);
  }
  std::sort(kept.begin(), kept.end(), [](auto a, auto b) { return a.result > b.result; });
  take_columns(kept = merged(kept, {kResult, kLeft, kRight}));
  for (ContractedAxes* group : {&kept, &depth}) {
    for (ContractedAxis& axis : *group) {
      if (is_swapped_) std::swap(axis.left, axis.right);
    }
  }
  for (const ContractedAxis& axis : kept) (axis.right ? batch : rows).push_back(axis);

  batch_ = {offsets_along(batch, kResult), offsets_along(batch, kLeft),
            offsets_along(batch, kRight)};
  rows_ = {offsets_along(rows, kResult), offsets_along(rows, kLeft), {}};
  steps_ = offsets_along(depth, kLeft);
  if (depth = merged(depth, {kRight}); !depth.empty()) run_ = depth.back(), depth.pop_back();
  runs_ = offsets_along(depth, kRight);

  // A shallow panel is soon packed, so its blocks are small enough for the cache.
  const int64_t count = rows_.result.size(), most = (steps_.size() <= 32 ? 3 : 12) * kRowUnit;
  block_rows_ = round_up(ceil_div(count, ceil_div(count, most)), kRowUnit);
  row_blocks_ = ceil_div(count, block_rows_);
}

template <class T>
void Contractor<T>::take_columns(ContractedAxes& axes) {
  if (axes.empty() || axes.back().result != 1) return;
  ContractedAxis last = axes.back();
  const auto rows_beside = [&](Stride packed) {
    int64_t rows = 1;
    for (const ContractedAxis& axis : axes) rows *= axis.*packed ? 1 : axis.length;
    return rows;
  };
  if (last.left && last.right) {
    if (last.left != 1 && last.right != 1) return;
    const bool has_more_rows =
        rows_beside(&ContractedAxis::left) > rows_beside(&ContractedAxis::right);
    is_lanewise_ = true;
    is_swapped_ = last.left != 1 || (last.right == 1 && has_more_rows);
  } else {
    // A panel that met just one row would be packed in vain, so the other factor is packed.
    const Stride owner = last.left ? &ContractedAxis::left : &ContractedAxis::right;
    is_lanewise_ = last.*owner == 1 && rows_beside(owner) == 1;
    is_swapped_ = (last.left != 0) != is_lanewise_;
  }
  if (is_swapped_) std::swap(last.left, last.right);
  columns_ = last;
  axes.pop_back();
}

template <class T>
void Contractor<T>::run(int64_t begin, int64_t end, T* result, const T* left, const T* right,
                        bool adds) const {
  if (is_swapped_) std::swap(left, right);
  for (int64_t block = begin; block < end; ++block) {
    const int64_t item = block / row_blocks_, first = block % row_blocks_ * block_rows_;
    ListedTiles<T> tiles;
    tiles.rows = std::min<int64_t>(block_rows_, rows_.result.size() - first);
    tiles.a = left + batch_.left[item], tiles.a_rows = &rows_.left[first];
    tiles.c = result + batch_.result[item], tiles.c_rows = &rows_.result[first];
    tiles.adds = adds;
    multiply(tiles, right + batch_.right[item]);
  }
}

template <class T>
void Contractor<T>::multiply(ListedTiles<T> block, const T* right) const {
  alignas(kVectorBytes) T panel[kPanelBytes / sizeof(T)];
  const int64_t depth = steps_.size(), lanes = kernels_.lanes;
  const int64_t most = std::min<int64_t>(kMaxDepth, std::size(panel) / lanes / kMaxTileVectors);
  const int64_t stretches = std::max<int64_t>(ceil_div(depth, most), 1);
  for (int64_t i = 0; i < stretches; ++i, block.adds = true) {
    const int64_t first = depth * i / stretches;
    block.depth = depth * (i + 1) / stretches - first;
    block.a_steps = steps_.data() + first;
    for_panels(kernels_, columns_.length, [&](int64_t column, int64_t columns, int64_t vectors) {
      ListedTiles<T> tiles = block;
      tiles.a += column * columns_.left, tiles.c += column;
      tiles.last_lanes = columns - (vectors - 1) * lanes;
      const T* source = right + column * columns_.right;
      // Packing gains nothing on a panel that is dense already, or that is read only a few times.
      const bool is_even = runs_.size() == 1 && columns_.right == 1;
      if (is_even && (run_.right == columns || tiles.rows <= 3 * kTileRows)) {
        tiles.b = source + first * run_.right, tiles.b_stride = run_.right;
      } else {
        pack(source, first, tiles.depth, columns, vectors * lanes, panel);
        tiles.b = panel, tiles.b_stride = vectors * lanes;
      }
      kernels_.listed_tiles[is_lanewise_][vectors - 1](tiles);
    });
  }
}

template <class T>
void Contractor<T>::pack(const T* right, int64_t first, int64_t depth, int64_t columns,
                         int64_t width, T* out) const {
  for (int64_t p = first, taken; p < first + depth; p += taken, out += taken * width) {
    const T* from = right + runs_[p / run_.length] + p % run_.length * run_.right;
    taken = std::min(run_.length - p % run_.length, first + depth - p);
    if (columns_.right == 1 || (run_.right == 1 && columns_.right != 0)) {
      kernels_.pack_panel(from, taken, run_.right, columns, columns_.right, width, out);
      continue;
    }
    for (int64_t i = 0; i < taken; ++i) {
      for (int64_t j = 0; j < columns; ++j)
        out[i * width + j] = from[i * run_.right + j * columns_.right];
    }
  }
}

template class Contractor<float>;
template class Contractor<double>;

void CpuDevice::contract(const ContractionJob& job) {
  with_compute_type(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Contractor<T> contractor(kernels_for<T>(variant_), job.axes);
    const int64_t per_task = kTaskProducts / (contractor.products_of_a_block() + 1);
    for_ranges(contractor.blocks(), per_task, [&](int64_t begin, int64_t end) {
      contractor.run(begin, end, static_cast<T*>(job.result), static_cast<const T*>(job.left),
                     static_cast<const T*>(job.right), /*adds=*/false);
    });
  });
}

}  // namespace gs::cpu
