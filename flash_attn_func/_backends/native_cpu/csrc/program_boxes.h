// The least and the greatest element in a box of a captured tensor, for _program/bounds.py.
#pragma once

#include <initializer_list>
#include <limits>

#include "program_tensors.h"

namespace program {

template <class T>
struct Extremes {
  Pack<T> low, high;
  Bools is_known;
};

// Block after block asks about the same keys, as in `documents[j]`, so recent answers are kept.
class BoxScanner {
 public:
  using Corners = std::initializer_list<Ints>;  // the first and the last index of each axis in turn

  BoxScanner() {
    for (Answer& answer : answers_) answer.box.tensor = nullptr;
  }

  // A box of more than `limit` elements is not known.
  template <class T, class Stored>
  Extremes<T> extremes(const Captured& x, Corners corners, Index limit) {
    return each_lane<T, Stored>(x, corners.begin(), limit);
  }

 private:
  static constexpr int SLOT_BITS = 8;

  struct Box {
    const Captured* tensor;
    const char* data;  // which moves with the batch row
    Index type_size;   // of the type in which it is read
    Index first[MOST_AXES], last[MOST_AXES];
  };
  template <class T>
  struct Interval {
    T low, high;
    bool is_known;
  };
  struct Answer {
    Box box;
    Interval<float> floats;
    Interval<double> doubles;
    Interval<Index> ints;

    Interval<float>& of(float) { return floats; }
    Interval<double>& of(double) { return doubles; }
    Interval<Index>& of(Index) { return ints; }
  };

  template <class T, class Stored>
  NEVER_INLINE Extremes<T> each_lane(const Captured& x, const Ints* corners, Index limit) {
    Extremes<T> lanes = {};
    for (int lane = 0; lane < WIDTH; lane++) {
      Box box = {&x, x.data, sizeof(T), {}, {}};
      for (Index axis = 0; axis < x.rank; axis++) {
        box.first[axis] = corners[2 * axis][lane], box.last[axis] = corners[2 * axis + 1][lane];
      }
      if (!fits(box, limit)) continue;
      Answer& answer = answers_[slot_of(box)];
      Interval<T>& found = answer.of(T{});
      if (answer.box.tensor != &x || __builtin_memcmp(&answer.box, &box, sizeof box)) {
        answer.box = box;
        found = scan<T, Stored>(box);
      }
      lanes.low[lane] = found.low, lanes.high[lane] = found.high;
      lanes.is_known[lane] = found.is_known ? -1 : 0;
    }
    return lanes;
  }

  static bool fits(const Box& box, Index limit) {
    double count = 1;
    for (Index axis = 0; axis < box.tensor->rank; axis++) {
      const Index first = box.first[axis], last = box.last[axis], size = box.tensor->sizes[axis];
      if (first < -size || last >= size || first > last) return false;
      count *= double(last) - double(first) + 1;
    }
    return count <= double(limit);
  }

  static uint64_t slot_of(const Box& box) {
    constexpr uint64_t GOLDEN_RATIO = 0x9e3779b97f4a7c15;
    uint64_t hash = reinterpret_cast<uintptr_t>(box.tensor);
    for (Index axis = 0; axis < box.tensor->rank; axis++) {
      hash = ((hash + box.first[axis]) * GOLDEN_RATIO + box.last[axis]) * GOLDEN_RATIO;
    }
    return hash >> (64 - SLOT_BITS);
  }

  template <class T, class Stored>
  static Interval<T> scan(const Box& box) {
    const Captured& x = *box.tensor;
    const Index inner = x.rank - 1;
    const auto offset = [&](Index axis, Index i) {
      return (i < 0 ? i + x.sizes[axis] : i) * x.strides[axis];
    };
    using Limits = std::numeric_limits<T>;
    Interval<T> found = {Limits::max(), Limits::lowest(), true};
    for (Box rest = box;;) {
      Index row = 0;
      for (Index axis = 0; axis < inner; axis++) row += offset(axis, rest.first[axis]);
      for (Index i = box.first[inner]; i <= box.last[inner]; i++) {
        const T element = x.element<T, Stored>(row + offset(inner, i));
        found.low = min(found.low, element), found.high = max(found.high, element);
        found.is_known &= element == element;
      }
      Index axis = inner - 1;
      for (; axis >= 0 && ++rest.first[axis] > box.last[axis]; axis--) {
        rest.first[axis] = box.first[axis];
      }
      if (axis < 0) return found;
    }
  }

  Answer answers_[1 << SLOT_BITS];
};

}  // namespace program
