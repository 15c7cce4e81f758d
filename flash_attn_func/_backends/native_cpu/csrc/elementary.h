// exp and tanh on vectors, to a few units in the last place. NaN stays NaN.
#pragma once

#include <initializer_list>

#include "simd.h"

constexpr double LN_2 = 0.693147180559945309417;

// Below this, e^x is less than half the smallest subnormal number, and rounds to zero.
constexpr Real LOWEST_EXPONENT = Real((IS_DOUBLE ? -1075 : -150) * LN_2);

// See lift.h. The smallest weight then has 40 bits of room above the subnormal numbers.
constexpr int LIFT_BITS = IS_DOUBLE ? 128 : 64;
constexpr Real INVERSE_LIFT = Real(IS_DOUBLE ? 0x1p-128 : 0x1p-64);

// 2^shift * e^x = 2^whole * 2^fraction, with |fraction| <= 1/2.
struct Exponent {
  Vector power_of_two, fraction;

  ALWAYS_INLINE explicit Exponent(Vector x, int shift = 0) {
    using Bits = VectorOf<std::conditional_t<IS_DOUBLE, uint64_t, uint32_t>>;
    constexpr int MANTISSA_BITS = IS_DOUBLE ? 52 : 23, BIAS = IS_DOUBLE ? 1023 : 127;
    // Adding this rounds to an integer, and leaves that integer plus the bias in the low bits.
    const Real rounder = Real(3 * (Index{1} << (MANTISSA_BITS - 1)) + BIAS + shift);
    const Vector rounded = x * Real(1 / LN_2) + rounder;
    power_of_two = bit_cast<Vector>(bit_cast<Bits>(rounded) << MANTISSA_BITS);
    fraction = x * Real(1 / LN_2) - (rounded - rounder);
  }
};

constexpr double taylor_coefficient(int n) {
  return n == 0 ? 1 : taylor_coefficient(n - 1) * LN_2 / n;
}

// The Taylor series of 2^x from degree FROM to degree TO, over x^FROM.
template <int FROM, int TO>
ALWAYS_INLINE Vector exp2_series(Vector x) {
  constexpr Real COEFFICIENT = Real(taylor_coefficient(FROM));
  if constexpr (FROM == TO) {
    return splat(COEFFICIENT);
  } else {
    return exp2_series<FROM + 1, TO>(x) * x + COEFFICIENT;
  }
}

constexpr int EXP_DEGREE = IS_DOUBLE ? 12 : 6;

// 2^x for |x| <= 1/2. In float, the quintic of least relative error (1.1e-7) saves a term.
ALWAYS_INLINE Vector exp2_of_fraction(Vector x) {
  if constexpr (IS_DOUBLE) return exp2_series<0, EXP_DEGREE>(x);
  Vector sum = splat(0.00132647273f);
  UNROLLED for (const Real c : {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.0f}) {
    sum = sum * x + c;
  }
  return sum;
}

// 2^LIFT_BITS * e^x, for x <= 0. Exact at 0.
ALWAYS_INLINE Vector lifted_exp(Vector x) {
  const Exponent e(max(splat(LOWEST_EXPONENT), x), LIFT_BITS);
  return x < LOWEST_EXPONENT ? Vector{} : exp2_of_fraction(e.fraction) * e.power_of_two;
}

// With m = e^(-2|x|) - 1, tanh |x| = -m / (2 + m), which stays accurate near 0.
ALWAYS_INLINE Vector tanh(Vector x) {
  constexpr Real SATURATED = -40;  // m rounds to -1, even in double
  const Vector doubled = -2 * abs(x);
  const Exponent e(doubled < SATURATED ? splat(SATURATED) : doubled);
  const Vector small = exp2_series<1, EXP_DEGREE + 1>(e.fraction) * e.fraction;
  const Vector m = small * e.power_of_two + (e.power_of_two - 1);
  return (x < 0 ? m : -m) / (2 + m);
}
