// Each dtype in memory, to and from vectors of the accumulation type.
#pragma once

#include "simd.h"

using Floats = VectorOf<float>;
using Words = VectorOf<uint32_t>;

template <class T>
struct Plain {
  using Stored = T;
  static ALWAYS_INLINE Vector decode(VectorOf<T> x) { return __builtin_convertvector(x, Vector); }
  static ALWAYS_INLINE VectorOf<T> encode(Vector x) {
    return __builtin_convertvector(x, VectorOf<T>);
  }
};

// A bool mask reads as the bias that it stands for.
struct BoolAsBias {
  using Stored = uint8_t;
  static ALWAYS_INLINE Vector decode(VectorOf<uint8_t> x) {
    // Compilers convert whole vectors only between neighbouring sizes.
    const auto halves = __builtin_convertvector(x, VectorOf<uint16_t>);
    const Words words = __builtin_convertvector(halves, Words);
    return __builtin_convertvector(words, Flags) != 0 ? Vector{} : splat(-INFINITE);
  }
};

// A 16-bit format, given its conversions from and to the bits of a float.
template <class Format>
struct Half {
  using Stored = uint16_t;
  static ALWAYS_INLINE Vector decode(VectorOf<uint16_t> x) {
    const Words bits = Format::widen(__builtin_convertvector(x, Words));
    return __builtin_convertvector(bit_cast<Floats>(bits), Vector);
  }
  static ALWAYS_INLINE VectorOf<uint16_t> encode(Vector x) {
    const Words bits = bit_cast<Words>(__builtin_convertvector(x, Floats));
    return __builtin_convertvector(Format::narrow(bits), VectorOf<uint16_t>);
  }
};

constexpr uint32_t FLOAT_MAGNITUDE = 0x7fffffff, FLOAT_INFINITY = 0x7f800000;

// Drops the low bits, rounding to nearest and ties to even.
template <int BITS>
ALWAYS_INLINE Words shift_rounded(Words x) {
  return (x + ((1u << (BITS - 1)) - 1) + (x >> BITS & 1)) >> BITS;
}

struct Bfloat16 {
  static ALWAYS_INLINE Words widen(Words x) { return x << 16; }
  static ALWAYS_INLINE Words narrow(Words x) {
    return (x & FLOAT_MAGNITUDE) > FLOAT_INFINITY ? Words{} + 0x7fc0 : shift_rounded<16>(x);
  }
};

struct Float16 {
  static constexpr uint32_t SIGN = 0x8000, INFINITY_BITS = 0x7c00, SMALLEST_NORMAL = 0x0400;
  static constexpr uint32_t REBIAS = (127 - 15) << 23;
  // The last place of the floats from 1/2 up is 2^-24, which is float16's subnormal step.
  static constexpr uint32_t ONE_HALF = 126 << 23;

  static ALWAYS_INLINE Words widen(Words x) {
    const Words magnitude = x & (SIGN - 1), normal = (magnitude << 13) + REBIAS;
    const Words subnormal = bit_cast<Words>(bit_cast<Floats>(magnitude + ONE_HALF) - 0.5f);
    const Words finite = magnitude < SMALLEST_NORMAL ? subnormal : normal;
    return (magnitude < INFINITY_BITS ? finite : normal + REBIAS) | (x & SIGN) << 16;
  }
  static ALWAYS_INLINE Words narrow(Words x) {
    const Words magnitude = x & FLOAT_MAGNITUDE;
    const Words normal = min(shift_rounded<13>(magnitude - REBIAS), Words{} + INFINITY_BITS);
    const Words subnormal = bit_cast<Words>(bit_cast<Floats>(magnitude) + 0.5f) - ONE_HALF;
    const Words number = magnitude < (SMALLEST_NORMAL << 13) + REBIAS ? subnormal : normal;
    return (magnitude > FLOAT_INFINITY ? Words{} + 0x7e00 : number) | (x >> 16 & SIGN);
  }
};
