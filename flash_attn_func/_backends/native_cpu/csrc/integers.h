// Index arithmetic.
#pragma once

#include "call.h"
#include "variant.h"

// These two also serve vectors. If either argument is NaN they return the second.
template <class T>
ALWAYS_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
ALWAYS_INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
constexpr T clamp(T x, T lowest, T highest) {
  return min(max(x, lowest), highest);
}

constexpr Index divide_up(Index size, Index part) { return (size + part - 1) / part; }
constexpr Index round_up(Index size, Index part) { return divide_up(size, part) * part; }

struct Division {
  Index quotient, remainder;
};

// Of numbers that are not negative. A few 64-bit divisions take as long as a short head's product.
ALWAYS_INLINE Division divide(Index a, Index b) {
  const Index quotient = b == 1 ? a : (a | b) >> 32 ? a / b : uint32_t(a) / uint32_t(b);
  return {quotient, a - quotient * b};
}

// Half-open.
struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range shifted(Index by) const { return {begin + by, end + by}; }
  Range within(Range outer) const { return {max(begin, outer.begin), min(end, outer.end)}; }
};
