// Any contraction of two tensors, as products of matrices whose elements are found through lists.
//
// So the windows of a convolution and the heads of attention are read where they lie. The last axis
// of the result gives the columns, and the factor that has it is packed into panels.
#pragma once

#include "core/device.h"
#include "cpu/kernels.h"

namespace gs::cpu {

template <class T>
class Contractor {
 public:
  Contractor(const Kernels<T>& kernels, ContractedAxes axes);

  // Each fills a part of the result, whose bits do not depend on how they are shared out.
  int64_t blocks() const { return batch_.result.size() * row_blocks_ * column_blocks_; }
  int64_t products_of_a_block() const {
    return block_rows_ * steps_.size() * columns_.length / column_blocks_;
  }

  // If it `adds`, it does so to what the result holds.
  void run(int64_t begin, int64_t end, T* result, const T* left, const T* right, bool adds) const;

 private:
  // For each position along some axes.
  struct Offsets {
    std::vector<int64_t> result, left, right;
  };

  struct Panel {
    int64_t column, columns, vectors;
  };

  // A part of a panel: so many steps along the depth.
  struct Stretch {
    Panel panel;
    int64_t first, depth;
  };

  void take_columns(ContractedAxes& axes);
  void multiply(ListedTiles<T> tiles, const T* right, int64_t first_panel, int64_t panels) const;
  const T* start_of(const T* right, int64_t column, int64_t step) const;
  Patch patch_of(const T* right, const Stretch& stretch) const;
  void pack(const T* right, const Stretch& stretch, T* out) const;

  const Kernels<T>& kernels_;
  // Whether the factors have changed sides, and whether the left one has the columns too.
  bool is_swapped_ = false, is_lanewise_ = false;
  ContractedAxis columns_{1, 1, 0, 1};
  Offsets batch_, rows_;
  // Along the depth: the offsets of the left factor, and those of each even run of the right one.
  std::vector<int64_t> steps_, runs_;
  ContractedAxis run_{1, 0, 0, 1};
  std::vector<Panel> panels_;
  int64_t block_rows_ = 1, row_blocks_ = 0, column_blocks_ = 1;
};

}  // namespace gs::cpu
