// A *couple* is two bfloat16 numbers in the place of one float. A processor with bfloat16 dot
// products multiplies two couples and adds both products to a float in one step, so a matrix
// product whose operands are coupled along their depth has half as many steps.
//
// Any two depths may share a couple, if both operands agree. We couple whole vectors, lane by lane,
// which needs no shuffle. Inputs lose nothing by it. Weights are rounded, as in plain attention.
#pragma once

#include "dtypes.h"

// How many steps a sum of so many products takes.
constexpr Index depth_of(Index count) { return COUPLES ? (count + 1) / 2 : count; }

// To nearest, with ties away from zero. The low half is left over.
ALWAYS_INLINE Words rounded_bits(Vector x) {
  const Floats numbers = __builtin_convertvector(x, Floats);
  return numbers == numbers ? bit_cast<Words>(numbers) + 0x8000 : bit_cast<Words>(numbers);
}

// The result is no number: only move it, or give it to `add_product`.
template <class Result = Vector>
ALWAYS_INLINE Result couple(Vector first, Vector second) {
  if constexpr (COUPLES) {
    return bit_cast<Result>(rounded_bits(first) >> 16 | (rounded_bits(second) & 0xffff0000));
  } else {
    return Result{};
  }
}

// Along a row of `count` numbers, its first half with its second. A vector past them must be
// readable, and a zero must follow an odd count.
inline void couple_halves(const Real* from, Index count, Real* to) {
  const Index half = divide_up(count, 2);
  for (Index i = 0; i < half; i += LANES)
    store(to + i, couple(load(from + i), load(from + half + i)));
}

// One row with another, or with zeros if that is null.
inline void couple_rows(const Real* first, const Real* second, Index count, Real* to) {
  for (Index i = 0; i < count; i += LANES) {
    store(to + i, couple(load(first + i), second ? load(second + i) : Vector{}));
  }
}

// Each even row with the next.
inline void couple_neighbours(Rows from, Index rows, Index columns, Rows to) {
  for (Index r = 0; r < rows; r += 2) {
    couple_rows(from[r], r + 1 < rows ? from[r + 1] : nullptr, columns, to[r / 2]);
  }
}

// The same operand in every lane.
template <class Result = Vector>
ALWAYS_INLINE Result broadcast(const Real* operand) {
  if constexpr (COUPLES) {
    uint32_t bits;
    __builtin_memcpy(&bits, operand, sizeof bits);
    return bit_cast<Result>(Words{} + bits);
  } else {
    return splat(*operand);
  }
}

template <class Sums>
ALWAYS_INLINE void add_product(Sums& sums, Sums a, Sums b) {
  if constexpr (!COUPLES) {
    sums += a * b;
  } else {
#if defined(__AVX512BF16__) && defined(__AVX512VL__)
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && !defined(VARIANT_VECTOR_BYTES)
    __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
#elif defined(VARIANT_COUPLES) && !defined(PORTABLE_COUPLES)
#error "this compiler does not know the processor's bfloat16 dot products"
#else  // slower than floats, but lets any machine test the rest
    const Words x = bit_cast<Words>(a), y = bit_cast<Words>(b);
    sums += bit_cast<Sums>(x & 0xffff0000) * bit_cast<Sums>(y & 0xffff0000);
    sums += bit_cast<Sums>(x << 16) * bit_cast<Sums>(y << 16);
#endif
  }
}
