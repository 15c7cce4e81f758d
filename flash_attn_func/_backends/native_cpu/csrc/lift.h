// A weight may be as small as the smallest subnormal number, and many processors multiply those a
// hundred times more slowly. So the weights, and all that is linear in them, are *lifted* by a
// power of two until a result is written. That is exact, and needs no floating-point mode.
//
// A lifted number overflows sooner. If a result is not finite, the call starts again without a
// lift.
#pragma once

#include "elementary.h"

class Lift {
 public:
  explicit Lift(bool is_on) : is_on_(is_on) {}

  bool is_on() const { return is_on_; }
  Real inverse() const { return is_on_ ? INVERSE_LIFT : 1; }

  // Any thread may call these.
  void expect_finite(bool is_finite) {
    if (is_on_ && !is_finite) __atomic_store_n(&has_failed_, true, __ATOMIC_RELAXED);
  }
  bool has_failed() const { return __atomic_load_n(&has_failed_, __ATOMIC_RELAXED); }

 private:
  const bool is_on_;
  bool has_failed_ = false;
};

// Whether every vector that it has been shown is finite.
class FiniteCheck {
 public:
  // x - x is NaN for NaN and for infinity, and a NaN outlasts any `or` of bits.
  ALWAYS_INLINE void include(Vector x) { bits_ |= bit_cast<Flags>(x - x); }
  ALWAYS_INLINE bool passes() const { return sum_of_lanes(bit_cast<Vector>(bits_)) == 0; }

 private:
  Flags bits_ = {};
};

// `count` is rounded up to whole vectors.
inline bool all_finite(const Real* numbers, Index count) {
  FiniteCheck check;
  for (Index i = 0; i < count; i += LANES) check.include(load(numbers + i));
  return check.passes();
}
