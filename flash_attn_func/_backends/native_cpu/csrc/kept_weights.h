// Under vmap, many directions or cotangents may go through the same q and k. A thread then keeps
// a unit's exp(S - peak), which spares the later units a matrix product and the exponentials.
#pragma once

#include "buffer.h"
#include "softmax.h"

class KeptWeights {
 public:
  // With no rows it keeps nothing.
  KeptWeights(Index rows, Index most_columns)
      : stride_(most_columns), numerators_(rows * most_columns), softmax_(rows) {}

  // Rows count from the start of the unit.
  void keep(Index row, const RowSoftmax& softmax, const Real* numerators, Index columns) {
    if (!softmax_.data()) return;
    softmax_[row] = softmax;
    copy(numerators, columns, numerators_.data() + row * stride_);
  }

  void restore(Index row, RowSoftmax& softmax, Real* numerators, Index columns) const {
    softmax = softmax_[row];
    copy(numerators_.data() + row * stride_, columns, numerators);
  }

 private:
  static ALWAYS_INLINE void copy(const Real* from, Index count, Real* to) {
    for (Index i = 0; i < count; i += LANES) store(to + i, load(from + i));
  }

  const Index stride_;
  Buffer<Real> numerators_;
  Buffer<RowSoftmax> softmax_;
};
