// One thread's copy of a dense layer of kUnits inputs and outputs, with its share of the gradients.
#pragma once

#include "product.h"

namespace gs::GS_TARGET {

template <int kStripRows>
class Layer {
 public:
  using Strip = Matrix<kStripRows, kUnits>;

  void read(const T* weights, const T* bias) {
    w_.read(weights), bias_.read(bias);
    for (int i = 0; i < kUnits; ++i) {
      for (int j = 0; j < kUnits; ++j) transposed_[j][i] = w_[i][j];
    }
  }

  // Only the first kBiased rows take the bias.
  template <int kBiased = kStripRows>
  void forward(Strip& x, Strip& z) {
    multiply<kStripRows, kUnits, kUnits>(x, w_, [&](int i, int j, V sum) {
      z.at(i, j) = kBiased == kStripRows || i < kBiased ? sum + bias_.at(0, j) : sum;
    });
  }

  // It gives each vector of the gradient of x to finish(row, column, vector).
  template <int kBiased = kStripRows, class Finish>
  void backward(Strip& x, Strip& dz, Finish finish) {
    add_transposed_product<kUnits, kStripRows, kUnits>(x, dz, dw_);
    for (int j = 0; j < kUnits; j += kWidth) {
      V sums[4] = {};
      for (int i = 0; i < kBiased; i += 4) GS_EACH(k, 4) sums[k] = sums[k] + dz.at(i + k, j);
      GS_EACH(k, 4) dbias_.at(0, j) = dbias_.at(0, j) + sums[k];
    }
    multiply<kStripRows, kUnits, kUnits>(dz, transposed_, finish);
  }

  void add_to(T* dw, T* dbias) { dw_.add_to(dw), dbias_.add_to(dbias); }

 private:
  Matrix<kUnits, kUnits> w_, transposed_, dw_;
  Matrix<1, kUnits> bias_, dbias_;
};

}  // namespace gs::GS_TARGET
