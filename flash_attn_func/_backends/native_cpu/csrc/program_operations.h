// Each operation of _program/operations.py, which says what it means. All are defined for any
// operands, since a hidden pair may hold anything.
#pragma once

#include "elementary.h"
#include "program_values.h"

namespace program::op {

ALWAYS_INLINE Ints add(Ints a, Ints b) { return Ints(Naturals(a) + Naturals(b)); }
ALWAYS_INLINE Ints subtract(Ints a, Ints b) { return Ints(Naturals(a) - Naturals(b)); }
ALWAYS_INLINE Ints multiply(Ints a, Ints b) { return Ints(Naturals(a) * Naturals(b)); }
ALWAYS_INLINE Ints negate(Ints x) { return Ints(-Naturals(x)); }
ALWAYS_INLINE Ints abs(Ints x) { return x < 0 ? negate(x) : x; }
ALWAYS_INLINE Ints minimum(Ints a, Ints b) { return min(a, b); }
ALWAYS_INLINE Ints maximum(Ints a, Ints b) { return max(a, b); }

ALWAYS_INLINE Reals add(Reals a, Reals b) { return a + b; }
ALWAYS_INLINE Reals subtract(Reals a, Reals b) { return a - b; }
ALWAYS_INLINE Reals multiply(Reals a, Reals b) { return a * b; }
ALWAYS_INLINE Reals divide(Reals a, Reals b) { return a / b; }
ALWAYS_INLINE Reals negate(Reals x) { return -x; }
ALWAYS_INLINE Reals abs(Reals x) { return x <= 0 ? 0 - x : x; }
ALWAYS_INLINE Reals minimum(Reals a, Reals b) { return a != a ? a : min(a, b); }
ALWAYS_INLINE Reals maximum(Reals a, Reals b) { return a != a ? a : max(a, b); }
ALWAYS_INLINE Reals times(Reals a, Reals b) { return ((a == 0) | (b == 0)) ? Reals{} : a * b; }
ALWAYS_INLINE Reals detach(Reals x) { return x; }

ALWAYS_INLINE Ints bit_and(Ints a, Ints b) { return a & b; }
ALWAYS_INLINE Ints bit_or(Ints a, Ints b) { return a | b; }
ALWAYS_INLINE Ints bit_xor(Ints a, Ints b) { return a ^ b; }
ALWAYS_INLINE Ints bit_not(Ints x) { return ~x; }
ALWAYS_INLINE Ints shift_left(Ints x, Ints count) {
  return Naturals(count) < 64 ? Ints(Naturals(x) << Naturals(count & 63)) : Ints{};
}
ALWAYS_INLINE Ints shift_right(Ints x, Ints count) {
  return x >> (Naturals(count) < 64 ? count : all<Index>(63));
}

template <class T>
ALWAYS_INLINE Bools less(T a, T b) {
  return converted<Bools>(a < b);
}
template <class T>
ALWAYS_INLINE Bools less_equal(T a, T b) {
  return converted<Bools>(a <= b);
}
template <class T>
ALWAYS_INLINE Bools equal(T a, T b) {
  return converted<Bools>(a == b);
}
template <class T>
ALWAYS_INLINE Bools not_equal(T a, T b) {
  return converted<Bools>(a != b);
}
template <class T>
ALWAYS_INLINE T where(Bools condition, T chosen, T otherwise) {
  return converted<decltype(chosen < otherwise)>(condition) ? chosen : otherwise;
}

ALWAYS_INLINE Reals to_float(Ints x) { return converted<Reals>(x); }
ALWAYS_INLINE Ints to_int(Reals x) {
  constexpr Real LIMIT = 0x1p63;
  return converted<Ints>(((x >= -LIMIT) & (x < LIMIT)) ? x : all(-LIMIT));
}
ALWAYS_INLINE Ints bool_to_int(Bools x) { return x & 1; }
ALWAYS_INLINE Reals round_to_float32(Reals x) {
  return converted<Reals>(converted<Pack<float>>(x));
}

// Towards zero, by a divisor that is neither 0 nor -1. Doubles divide far faster than integers.
ALWAYS_INLINE Ints truncated_quotient(Ints a, Ints b) {
  constexpr int EXACT_BITS = 52;
  if (or_of_lanes(Naturals(abs(a) | abs(b))) >> EXACT_BITS) return a / b;
  return converted<Ints>(converted<Doubles>(a) / converted<Doubles>(b));
}
NEVER_INLINE Ints floor_divide(Ints a, Ints b) {
  const auto is_safe = (b > 0) | (b < -1);
  const Ints quotient = truncated_quotient(a, is_safe ? b : all<Index>(1));
  const Ints rest = subtract(a, multiply(quotient, b));
  return is_safe ? add(quotient, Ints((rest != 0) & ((rest ^ b) < 0))) : negate(a);
}
ALWAYS_INLINE Ints remainder(Ints a, Ints b) {
  return subtract(a, multiply(floor_divide(a, b), b));
}

// Adding 1 / epsilon leaves no bit for a fraction.
ALWAYS_INLINE Reals round(Reals x) {
  constexpr Real WHOLE = Real(IS_DOUBLE ? 0x1p52 : 0x1p23);
  const Reals magnitude = (abs(x) + WHOLE) - WHOLE;
  return ((abs(x) < WHOLE) & (x != 0)) ? (x < 0 ? -magnitude : magnitude) : x;
}
ALWAYS_INLINE Reals floor(Reals x) {
  const Reals nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}

// The elementary functions are computed in double, so a float result is within an ulp.
template <class Function, class... Operands>
NEVER_INLINE Reals each_lane(Function function, Operands... operands) {
  Reals result = {};
  for (int lane = 0; lane < WIDTH; lane++) result[lane] = Real(function(operands[lane]...));
  return result;
}
#define FROM_LIBM(function, ...) \
  each_lane([](auto... lanes) { return __builtin_##function(lanes...); }, __VA_ARGS__)

ALWAYS_INLINE Reals power(Reals a, Reals b) { return FROM_LIBM(pow, a, b); }
ALWAYS_INLINE Reals fmod(Reals a, Reals b) { return FROM_LIBM(fmod, a, b); }
ALWAYS_INLINE Reals log(Reals x) { return FROM_LIBM(log, x); }
ALWAYS_INLINE Reals log2(Reals x) { return FROM_LIBM(log2, x); }
ALWAYS_INLINE Reals log10(Reals x) { return FROM_LIBM(log10, x); }
ALWAYS_INLINE Reals log1p(Reals x) { return FROM_LIBM(log1p, x); }
ALWAYS_INLINE Reals sqrt(Reals x) { return FROM_LIBM(sqrt, x); }
ALWAYS_INLINE Reals sin(Reals x) { return FROM_LIBM(sin, x); }
ALWAYS_INLINE Reals cos(Reals x) { return FROM_LIBM(cos, x); }
ALWAYS_INLINE Reals atan(Reals x) { return FROM_LIBM(atan, x); }
ALWAYS_INLINE Reals erf(Reals x) { return FROM_LIBM(erf, x); }

// 2^x = scale * (1 + excess), to about 30 bits, for every x at which a float can tell.
struct PowerOfTwo {
  Doubles scale, excess;

  ALWAYS_INLINE PowerOfTwo(Reals given, double factor) {
    constexpr double LIMIT = 200, ROUNDER = 0x1.8p52 + 1023;  // as in elementary.h
    const Doubles x = min(all(LIMIT), max(all(-LIMIT), converted<Doubles>(given) * factor));
    const Doubles rounded = x + ROUNDER;
    scale = Doubles(Naturals(rounded) << 52);
    excess = series<1>(x - (rounded - ROUNDER));
  }
  ALWAYS_INLINE Doubles value() const { return scale * excess + scale; }
  ALWAYS_INLINE Doubles less_one() const { return scale * excess + (scale - 1); }

 private:
  template <int DEGREE>
  static ALWAYS_INLINE Doubles series(Doubles x) {
    constexpr double COEFFICIENT = taylor_coefficient(DEGREE);
    if constexpr (DEGREE == 8) {
      return COEFFICIENT * x;
    } else {
      return (series<DEGREE + 1>(x) + COEFFICIENT) * x;
    }
  }
};

ALWAYS_INLINE Reals exp(Reals x) {
  if constexpr (IS_DOUBLE) return FROM_LIBM(exp, x);
  return converted<Reals>(PowerOfTwo(x, 1 / LN_2).value());
}
ALWAYS_INLINE Reals exp2(Reals x) {
  if constexpr (IS_DOUBLE) return FROM_LIBM(exp2, x);
  return converted<Reals>(PowerOfTwo(x, 1).value());
}
ALWAYS_INLINE Reals expm1(Reals x) {
  if constexpr (IS_DOUBLE) return FROM_LIBM(expm1, x);
  return converted<Reals>(PowerOfTwo(x, 1 / LN_2).less_one());
}
ALWAYS_INLINE Reals tanh(Reals x) {
  if constexpr (IS_DOUBLE) return FROM_LIBM(tanh, x);
  const Doubles m = PowerOfTwo(x, 2 / LN_2).less_one();
  return converted<Reals>(m / (m + 2));
}
ALWAYS_INLINE Reals sigmoid(Reals x) {
  if constexpr (IS_DOUBLE) return 1 / (1 + exp(-x));
  return converted<Reals>(1 / (1 + PowerOfTwo(x, -1 / LN_2).value()));
}

#undef FROM_LIBM

}  // namespace program::op
