// Any contraction of two tensors, as products of matrices.
#pragma once

#include <memory>

#include "core/device.h"
#include "cpu/kernels.h"

namespace gs::cpu {

// With fewer blocks of rows, the threads share out the columns too.
inline constexpr int64_t kEnoughBlocks = 16;

template <class T>
class Contractor {
 public:
  // The fastest for these axes.
  static std::unique_ptr<Contractor> of(const Kernels<T>& kernels, const ContractedAxes& axes,
                                        bool keeps_ties);

  virtual ~Contractor() = default;

  // Each fills a part of the result, whose bits do not depend on how they are shared out.
  virtual int64_t blocks() const = 0;
  virtual int64_t products_of_a_block() const = 0;

  // If it `adds`, it does so to what the result holds.
  virtual void run(int64_t begin, int64_t end, T* result, const T* left, const T* right,
                   bool adds) const = 0;
};

// Finds the elements of its matrices through lists, so the windows of a convolution and the heads
// of attention are read where they lie. The last axis of the result gives the columns, and the
// factor that has it is packed into panels.
template <class T>
class DirectContractor final : public Contractor<T> {
 public:
  DirectContractor(const Kernels<T>& kernels, ContractedAxes axes);

  int64_t blocks() const override { return batch_.result.size() * row_blocks_ * column_blocks_; }
  int64_t products_of_a_block() const override {
    return block_rows_ * steps_.size() * columns_.length / column_blocks_;
  }
  void run(int64_t begin, int64_t end, T* result, const T* left, const T* right,
           bool adds) const override;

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
