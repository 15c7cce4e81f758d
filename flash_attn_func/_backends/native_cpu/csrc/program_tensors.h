// One batch row of a captured tensor or of its gradient. No index reaches outside it.
#pragma once

#include "program_values.h"

namespace program {

constexpr int MOST_AXES = 6;

struct Captured {
  char* data;
  Dtype dtype;
  Index rank, sizes[MOST_AXES], strides[MOST_AXES];

  void point(const Operand& operand, char* batch_row, Index batch_axes) {
    data = batch_row;
    dtype = operand.dtype;
    rank = operand.rank - batch_axes;
    for (Index axis = 0; axis < rank; axis++) {
      sizes[axis] = operand.size(batch_axes + axis);
      strides[axis] = operand.stride(batch_axes + axis);
    }
  }

  ALWAYS_INLINE Ints size(int axis) const { return all(sizes[axis]); }

  // An element's offset is the sum of these. An index out of range counts as 0.
  ALWAYS_INLINE Ints offset(int axis, Ints index) const {
    const Ints wrapped = index + (index < 0 ? size(axis) : Ints{});
    return (Naturals(wrapped) < Naturals(size(axis)) ? wrapped : Ints{}) * strides[axis];
  }

  ALWAYS_INLINE Reals floats(Ints offsets) const { return gather<Real, Real>(offsets); }
  ALWAYS_INLINE Bools bools(Ints offsets) const { return gather<Index, uint8_t>(offsets) != 0; }
  ALWAYS_INLINE Ints ints(Ints offsets) const {
    if (dtype == Dtype::INT32) return gather<Index, int32_t>(offsets);
    return gather<Index, int64_t>(offsets);
  }

  // A gradient is summed in double, since every pair may add to the same element.
  template <class Floating>
  ALWAYS_INLINE void add(Ints offsets, Floating gradients) const {
    double* totals = reinterpret_cast<double*>(data);
    for (int lane = 0; lane < WIDTH; lane++) totals[offsets[lane]] += gradients[lane];
  }

 private:
  template <class T, class Stored>
  ALWAYS_INLINE Pack<T> gather(Ints offsets) const {
    return gather<T, Stored>(offsets, std::make_integer_sequence<int, WIDTH>{});
  }
  template <class T, class Stored, int... LANE>
  ALWAYS_INLINE Pack<T> gather(Ints offsets, std::integer_sequence<int, LANE...>) const {
    return Pack<T>{reinterpret_cast<const Stored*>(data)[offsets[LANE]]...};
  }
};

}  // namespace program
