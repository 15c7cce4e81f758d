// Each operation of _mods/program/operations.py, which says what it means. All are defined for any
// operands, since a hidden pair may hold anything.
#pragma once

#include "elementary.h"
#include "program_values.h"

namespace program::op {

template <class F>
using Lane = std::decay_t<decltype(F{}[0])>;
template <class F>
constexpr bool IS_WIDE = std::is_same_v<Lane<F>, double>;

ALWAYS_INLINE Ints add(Ints a, Ints b) { return Ints(Naturals(a) + Naturals(b)); }
ALWAYS_INLINE Ints subtract(Ints a, Ints b) { return Ints(Naturals(a) - Naturals(b)); }
ALWAYS_INLINE Ints multiply(Ints a, Ints b) { return Ints(Naturals(a) * Naturals(b)); }
ALWAYS_INLINE Ints negate(Ints x) { return Ints(-Naturals(x)); }
ALWAYS_INLINE Ints abs(Ints x) { return x < 0 ? negate(x) : x; }
ALWAYS_INLINE Ints minimum(Ints a, Ints b) { return min(a, b); }
ALWAYS_INLINE Ints maximum(Ints a, Ints b) { return max(a, b); }
NEVER_INLINE Ints integer_power(Ints base, Ints exponent) {
  Ints power = all<Index>(1), square = base;
  for (Naturals rest = Naturals(exponent); or_of_lanes(rest); rest >>= 1) {
    power = (rest & 1) != 0 ? multiply(power, square) : power;
    square = multiply(square, square);
  }
  return ((exponent >= 0) | (abs(base) == 1)) ? power : Ints{};
}

// F is Reals or Doubles.
template <class F>
ALWAYS_INLINE F add(F a, F b) {
  return a + b;
}
template <class F>
ALWAYS_INLINE F subtract(F a, F b) {
  return a - b;
}
template <class F>
ALWAYS_INLINE F multiply(F a, F b) {
  return a * b;
}
template <class F>
ALWAYS_INLINE F divide(F a, F b) {
  return a / b;
}
template <class F>
ALWAYS_INLINE F negate(F x) {
  return -x;
}
template <class F>
ALWAYS_INLINE F abs(F x) {
  return x <= 0 ? 0 - x : x;
}
template <class F>
ALWAYS_INLINE F minimum(F a, F b) {
  return a != a ? a : min(a, b);
}
template <class F>
ALWAYS_INLINE F maximum(F a, F b) {
  return a != a ? a : max(a, b);
}
template <class F>
ALWAYS_INLINE F times(F a, F b) {
  return ((a == 0) | (b == 0)) ? F{} : a * b;
}
template <class F>
ALWAYS_INLINE F detach(F x) {
  return x;
}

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

template <class T>
ALWAYS_INLINE Reals to_float(T x) {
  return converted<Reals>(x);
}
template <class T>
ALWAYS_INLINE Doubles to_double(T x) {
  return converted<Doubles>(x);
}
template <class F>
ALWAYS_INLINE Ints to_int(F x) {
  constexpr Lane<F> LIMIT = 0x1p63;
  return converted<Ints>(((x >= -LIMIT) & (x < LIMIT)) ? x : all(-LIMIT));
}
ALWAYS_INLINE Ints bool_to_int(Bools x) { return x & 1; }
ALWAYS_INLINE Reals round_to_float32(Reals x) {
  return converted<Reals>(converted<Pack<float>>(x));
}
template <class Format>
BULKY Reals round_to(Reals x) {
  const Words bits = resized<Words>(converted<Pack<float>>(x));
  return converted<Reals>(resized<Pack<float>>(Format::widen(Format::narrow(bits))));
}
ALWAYS_INLINE Reals round_to_float16(Reals x) { return round_to<Float16>(x); }
ALWAYS_INLINE Reals round_to_bfloat16(Reals x) { return round_to<Bfloat16>(x); }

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
template <class F>
BULKY F round(F x) {
  constexpr auto WHOLE = Lane<F>(IS_WIDE<F> ? 0x1p52 : 0x1p23);
  const F magnitude = (abs(x) + WHOLE) - WHOLE;
  return ((abs(x) < WHOLE) & (x != 0)) ? (x < 0 ? -magnitude : magnitude) : x;
}
template <class F>
ALWAYS_INLINE F floor(F x) {
  const F nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}

// The elementary functions are computed in double, so a float result is within an ulp.
template <class Function, class F, class... Others>
NEVER_INLINE F each_lane(Function function, F x, Others... others) {
  F result = {};
  for (int lane = 0; lane < WIDTH; lane++)
    result[lane] = Lane<F>(function(x[lane], others[lane]...));
  return result;
}
#define FROM_LIBM(function, ...) \
  each_lane([](auto... lanes) { return __builtin_##function(lanes...); }, __VA_ARGS__)

template <class F>
ALWAYS_INLINE F power(F a, F b) {
  return FROM_LIBM(pow, a, b);
}
template <class F>
ALWAYS_INLINE F fmod(F a, F b) {
  return FROM_LIBM(fmod, a, b);
}
template <class F>
ALWAYS_INLINE F log(F x) {
  return FROM_LIBM(log, x);
}
template <class F>
ALWAYS_INLINE F log2(F x) {
  return FROM_LIBM(log2, x);
}
template <class F>
ALWAYS_INLINE F log10(F x) {
  return FROM_LIBM(log10, x);
}
template <class F>
ALWAYS_INLINE F log1p(F x) {
  return FROM_LIBM(log1p, x);
}
template <class F>
ALWAYS_INLINE F sqrt(F x) {
  return FROM_LIBM(sqrt, x);
}
template <class F>
ALWAYS_INLINE F sin(F x) {
  return FROM_LIBM(sin, x);
}
template <class F>
ALWAYS_INLINE F cos(F x) {
  return FROM_LIBM(cos, x);
}
template <class F>
ALWAYS_INLINE F atan(F x) {
  return FROM_LIBM(atan, x);
}
template <class F>
ALWAYS_INLINE F erf(F x) {
  return FROM_LIBM(erf, x);
}

// 2^x = scale * (1 + excess), to about 30 bits, for every x at which a float can tell.
struct PowerOfTwo {
  Doubles scale, excess;

  template <class F>
  ALWAYS_INLINE PowerOfTwo(F given, double factor) {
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

template <class F>
BULKY F exp(F x) {
  if constexpr (IS_WIDE<F>) return FROM_LIBM(exp, x);
  return converted<F>(PowerOfTwo(x, 1 / LN_2).value());
}
template <class F>
BULKY F exp2(F x) {
  if constexpr (IS_WIDE<F>) return FROM_LIBM(exp2, x);
  return converted<F>(PowerOfTwo(x, 1).value());
}
template <class F>
BULKY F expm1(F x) {
  if constexpr (IS_WIDE<F>) return FROM_LIBM(expm1, x);
  return converted<F>(PowerOfTwo(x, 1 / LN_2).less_one());
}
template <class F>
BULKY F tanh(F x) {
  if constexpr (IS_WIDE<F>) return FROM_LIBM(tanh, x);
  const Doubles m = PowerOfTwo(x, 2 / LN_2).less_one();
  return converted<F>(m / (m + 2));
}
template <class F>
BULKY F sigmoid(F x) {
  if constexpr (IS_WIDE<F>) return 1 / (1 + exp(-x));
  return converted<F>(1 / (1 + PowerOfTwo(x, -1 / LN_2).value()));
}

#undef FROM_LIBM

}  // namespace program::op
