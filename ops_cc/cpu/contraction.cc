#include "cpu/contraction.h"

#include "cpu/device.h"
#include "cpu/panels.h"
#include "cpu/winograd.h"

namespace gs::cpu {
namespace {

// A panel stays in the first cache while the rows of a block go past it.
constexpr int64_t kPanelBytes = 32 * 1024, kMaxDepth = 256;
// A factor of this size is likely to be in cache as a whole.
constexpr int64_t kCachedBytes = 128 * 1024;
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
DirectContractor<T>::DirectContractor(const Kernels<T>& kernels, ContractedAxes axes)
    : kernels_(kernels) {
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
  for_panels(kernels, columns_.length, [&](int64_t column, int64_t columns, int64_t vectors) {
    panels_.push_back({column, columns, vectors});
  });
  column_blocks_ = std::clamp<int64_t>(kEnoughBlocks / blocks(), 1, panels_.size());
}

template <class T>
void DirectContractor<T>::take_columns(ContractedAxes& axes) {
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
void DirectContractor<T>::run(int64_t begin, int64_t end, T* result, const T* left, const T* right,
                              bool adds) const {
  if (is_swapped_) std::swap(left, right);
  for (int64_t block = begin; block < end; ++block) {
    const int64_t band = block / column_blocks_, part = block % column_blocks_;
    const int64_t item = band / row_blocks_, first = band % row_blocks_ * block_rows_;
    ListedTiles<T> tiles;
    tiles.rows = std::min<int64_t>(block_rows_, rows_.result.size() - first);
    tiles.a = left + batch_.left[item], tiles.a_rows = &rows_.left[first];
    tiles.c = result + batch_.result[item], tiles.c_rows = &rows_.result[first];
    tiles.adds = adds;
    const auto panels_before = [&](int64_t i) { return panels_.size() * i / column_blocks_; };
    multiply(tiles, right + batch_.right[item], panels_before(part),
             panels_before(part + 1) - panels_before(part));
  }
}

template <class T>
void DirectContractor<T>::multiply(ListedTiles<T> block, const T* right, int64_t first_panel,
                                   int64_t panels) const {
  alignas(kVectorBytes) T packed[kPanelBytes / sizeof(T)];
  const int64_t depth = steps_.size(), lanes = kernels_.lanes;
  // The first panel is the widest.
  const int64_t most = std::min<int64_t>(kMaxDepth, std::size(packed) / lanes / panels_[0].vectors);
  const int64_t levels = std::max<int64_t>(ceil_div(depth, most), 1);
  const auto stretch_at = [&](int64_t i) -> Stretch {
    const int64_t level = i / panels, first = depth * level / levels;
    return {panels_[first_panel + i % panels], first, depth * (level + 1) / levels - first};
  };
  const Stretch of_the_next_block{panels_[(first_panel + panels) % panels_.size()], 0,
                                  depth / levels};
  for (int64_t i = 0; i < levels * panels; ++i) {
    const Stretch stretch = stretch_at(i);
    const auto [column, columns, vectors] = stretch.panel;
    ListedTiles<T> tiles = block;
    tiles.a += column * columns_.left, tiles.a_steps = steps_.data() + stretch.first;
    tiles.c += column, tiles.adds |= i >= panels;
    tiles.depth = stretch.depth, tiles.last_lanes = columns - (vectors - 1) * lanes;
    // Packing gains nothing on a panel that is dense already, or that is read only a few times.
    const bool is_even = runs_.size() == 1 && columns_.right == 1;
    if (is_even && (run_.right == columns || tiles.rows <= 3 * kTileRows)) {
      tiles.b = right + column + stretch.first * run_.right, tiles.b_stride = run_.right;
    } else {
      pack(right, stretch, packed);
      tiles.b = packed, tiles.b_stride = vectors * lanes;
    }
    tiles.next = patch_of(right, i + 1 < levels * panels ? stretch_at(i + 1) : of_the_next_block);
    kernels_.listed_tiles[is_lanewise_][vectors - 1](tiles);
  }
}

template <class T>
const T* DirectContractor<T>::start_of(const T* right, int64_t column, int64_t step) const {
  return right + column * columns_.right + runs_[step / run_.length] +
         step % run_.length * run_.right;
}

// As if its first run went on.
template <class T>
Patch DirectContractor<T>::patch_of(const T* right, const Stretch& stretch) const {
  constexpr int64_t kSize = sizeof(T);
  if (int64_t(steps_.size()) * columns_.length * kSize <= kCachedBytes) return {};
  const auto first =
      reinterpret_cast<uintptr_t>(start_of(right, stretch.panel.column, stretch.first));
  const int64_t columns = stretch.panel.columns;
  if (columns_.right == 1) return {first, stretch.depth, columns * kSize, run_.right * kSize};
  if (run_.right == 1) return {first, columns, stretch.depth * kSize, columns_.right * kSize};
  return {};
}

template <class T>
void DirectContractor<T>::pack(const T* right, const Stretch& stretch, T* out) const {
  const auto [column, columns, vectors] = stretch.panel;
  const int64_t width = vectors * kernels_.lanes, end = stretch.first + stretch.depth;
  for (int64_t p = stretch.first, taken; p < end; p += taken, out += taken * width) {
    const T* from = start_of(right, column, p);
    taken = std::min(run_.length - p % run_.length, end - p);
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

template <class T>
std::unique_ptr<Contractor<T>> Contractor<T>::of(const Kernels<T>& kernels,
                                                 const ContractedAxes& axes, bool keeps_ties) {
  if (auto found = keeps_ties ? nullptr : winograd_contractor(kernels, axes)) return found;
  return std::make_unique<DirectContractor<T>>(kernels, axes);
}

template class Contractor<float>;
template class Contractor<double>;
template class DirectContractor<float>;
template class DirectContractor<double>;

void CpuDevice::contract(const ContractionJob& job) {
  with_compute_type(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto contractor = Contractor<T>::of(kernels_for<T>(variant_), job.axes, job.keeps_ties);
    const int64_t per_task = kTaskProducts / (contractor->products_of_a_block() + 1);
    for_ranges(contractor->blocks(), per_task, [&](int64_t begin, int64_t end) {
      contractor->run(begin, end, static_cast<T*>(job.result), static_cast<const T*>(job.left),
                      static_cast<const T*>(job.right), /*adds=*/false);
    });
  });
}

}  // namespace gs::cpu
