// One batch row of a captured tensor or of its gradient. No index reaches outside it.
#pragma once

#include "program_values.h"

namespace program {

constexpr int MOST_AXES = 6;

struct Captured {
  char* data;
  Index rank, sizes[MOST_AXES], strides[MOST_AXES];

  void point(const Operand& operand, char* batch_row, Index batch_axes) {
    data = batch_row;
    rank = operand.rank - batch_axes;
    for (Index axis = 0; axis < rank; axis++) {
      sizes[axis] = operand.size(batch_axes + axis);
      strides[axis] = operand.stride(batch_axes + axis);
    }
  }

  ALWAYS_INLINE Ints size(int axis) const { return all(sizes[axis]); }

  // An element's offset is the sum of these. An index out of range counts as 0.
  BULKY Ints offset(int axis, Ints index) const {
    const Ints wrapped = index + (index < 0 ? size(axis) : Ints{});
    return (Naturals(wrapped) < Naturals(size(axis)) ? wrapped : Ints{}) * strides[axis];
  }

  // `Stored` is a number's type, or a 16-bit format of dtypes.h.
  template <class T, class Stored>
  BULKY Pack<T> elements(Ints offsets) const {
    constexpr auto EACH_LANE = std::make_integer_sequence<int, WIDTH>{};
    if constexpr (std::is_arithmetic_v<Stored>) {
      return gather<T, Stored>(offsets, EACH_LANE);
    } else {
      const Words bits = resized<Words>(gather<uint32_t, uint16_t>(offsets, EACH_LANE));
      return converted<Pack<T>>(resized<Pack<float>>(Stored::widen(bits)));
    }
  }
  template <class T, class Stored>
  ALWAYS_INLINE T element(Index offset) const {
    if constexpr (std::is_arithmetic_v<Stored>) {
      return T(reinterpret_cast<const Stored*>(data)[offset]);
    } else {
      return elements<T, Stored>(all(offset))[0];
    }
  }

  // A gradient is summed in double, since every pair may add to the same element.
  template <class Floating>
  BULKY void add(Ints offsets, Floating gradients) const {
    double* totals = reinterpret_cast<double*>(data);
    for (int lane = 0; lane < WIDTH; lane++) totals[offsets[lane]] += gradients[lane];
  }

 private:
  template <class T, class Stored, int... LANE>
  ALWAYS_INLINE Pack<T> gather(Ints offsets, std::integer_sequence<int, LANE...>) const {
    return Pack<T>{element<T, Stored>(offsets[LANE])...};
  }
};

}  // namespace program
