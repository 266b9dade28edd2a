// Compiled once for each instruction set, with GS_TARGET set to its name.
#include "cpu/isa/folds.h"
#include "cpu/isa/networks.h"
#include "cpu/isa/spans.h"
#include "cpu/isa/squares.h"
#include "cpu/isa/tiles.h"

#define GS_QUOTE(text) #text
#define GS_NAME_OF(target) GS_QUOTE(target)

namespace gs::GS_TARGET {
namespace {

struct AddSquare : Binary {
  GS_FORMULA value(V total, V x) { return total + x * x; }
};

template <class T, int kIndex = 0>
constexpr void add_tiles(cpu::Kernels<T>& kernels) {
  if constexpr (kIndex < cpu::kTileRows * kMaxTileVectors) {
    constexpr int kRow = kIndex / kMaxTileVectors, kVector = kIndex % kMaxTileVectors;
    if constexpr (kVector < kTileVectors || kRow < cpu::kWideTileRows) {
      kernels.tiles[kRow][kVector] = multiply_tiles<T, kRow + 1, kVector + 1>;
    }
    if constexpr (kRow < 2) {
      kernels.listed_tiles[kRow][kVector] = multiply_listed<T, kRow == 1, kVector + 1>;
    }
    add_tiles<T, kIndex + 1>(kernels);
  }
}

template <class T>
constexpr cpu::Kernels<T> kernels() {
  cpu::Kernels<T> kernels{
      kLanes<T>,
      kTileVectors,
      kMaxTileVectors,
      FormulaTable<T, Formulas>::spans,
      SlopeTable<T, Formulas>::spans,
      {apply_to_jets<T, 2>, apply_to_jets<T, 4>},
      {Folder<T, Add>::fold, Folder<T, Maximum>::fold, Folder<T, Minimum>::fold},
      apply<T, AddSquare>,
      Folder<T, Add, Square>::fold,
      Folder<T, Add>::fold_columns,
      expand<T>,
      pack_panel<T>,
      unpack_panel<T>,
      {substitute<T, 1>, substitute<T, 2>},
      {map_squares<T, FromImage>, map_squares<T, FromFilter>, map_squares<T, FromOutput>,
       map_squares<T, ToOutput>, map_squares<T, ToFilter>},
      {},
      {},
      convert_truth<uint8_t, T>,
      convert_truth<T, uint8_t>,
  };
  add_tiles(kernels);
  return kernels;
}

}  // namespace

// Constant data: loading the library runs no code of this instruction set.
extern constexpr cpu::Variant kVariant{
    GS_NAME_OF(GS_TARGET),
    kernels<float>(),
    kernels<double>(),
    {widen<Float16>, widen<BFloat16>},
    {narrow<Float16>, narrow<BFloat16>},
};

}  // namespace gs::GS_TARGET
