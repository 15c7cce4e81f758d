// exp and tanh on vectors, to a few units in the last place. NaN stays NaN.
#pragma once

#include "simd.h"

constexpr double LN_2 = 0.693147180559945309417;

// Smaller weights become zero, long before their products turn subnormal, which is slow.
constexpr Real LOWEST_EXPONENT = IS_DOUBLE ? -600 : -69;

// e^x = 2^whole * 2^fraction, with |fraction| <= 1/2.
struct Exponent {
  Vector power_of_two, fraction;

  ALWAYS_INLINE explicit Exponent(Vector x) {
    using Bits = VectorOf<std::conditional_t<IS_DOUBLE, uint64_t, uint32_t>>;
    constexpr int MANTISSA_BITS = IS_DOUBLE ? 52 : 23, BIAS = IS_DOUBLE ? 1023 : 127;
    // Adding this rounds to an integer, and leaves that integer plus the bias in the low bits.
    constexpr Real ROUNDER = Real(3 * (Index{1} << (MANTISSA_BITS - 1)) + BIAS);
    const Vector rounded = x * Real(1 / LN_2) + ROUNDER;
    power_of_two = bit_cast<Vector>(bit_cast<Bits>(rounded) << MANTISSA_BITS);
    fraction = x * Real(1 / LN_2) - (rounded - ROUNDER);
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

// For x <= 0. Exactly 1 at 0.
ALWAYS_INLINE Vector exp_of_negative(Vector x) {
  const Exponent e(x);
  return x < LOWEST_EXPONENT ? Vector{} : exp2_series<0, EXP_DEGREE>(e.fraction) * e.power_of_two;
}

// With m = e^(-2|x|) - 1, tanh |x| = -m / (2 + m), which stays accurate near 0.
ALWAYS_INLINE Vector tanh(Vector x) {
  const Vector doubled = -2 * abs(x);
  const Exponent e(doubled < LOWEST_EXPONENT ? splat(LOWEST_EXPONENT) : doubled);
  const Vector small = exp2_series<1, EXP_DEGREE + 1>(e.fraction) * e.fraction;
  const Vector m = small * e.power_of_two + (e.power_of_two - 1);
  return (x < 0 ? m : -m) / (2 + m);
}
