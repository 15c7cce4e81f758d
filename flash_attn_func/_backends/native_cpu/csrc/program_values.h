// The values of a program, for several pairs at once. Its integers have 64 bits, so a vector holds
// as many pairs as it would doubles.
#pragma once

#include "dtypes.h"

// For what takes many instructions. A long program's compile time would grow with every copy.
#ifdef LONG_PROGRAM
#define BULKY NEVER_INLINE
#else
#define BULKY ALWAYS_INLINE
#endif

namespace program {

constexpr int WIDTH = VECTOR_BYTES / sizeof(int64_t);

template <class T>
struct PackType {
  typedef T Type __attribute__((vector_size(WIDTH * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(WIDTH * sizeof(T)), aligned(sizeof(T))));
};
template <class T>
using Pack = typename PackType<T>::Type;

using Reals = Pack<Real>;
using Doubles = Pack<double>;
using Ints = Pack<int64_t>;
using Naturals = Pack<uint64_t>;  // whose arithmetic wraps
using Bools = Ints;               // all ones or all zeros

template <class To, class From>
ALWAYS_INLINE To converted(From x) {
  return __builtin_convertvector(x, To);
}

// The first lanes of a vector, followed by zeros if it is too short.
template <class To, class From>
ALWAYS_INLINE To resized(From x) {
  To to = {};
  __builtin_memcpy(&to, &x, min(sizeof to, sizeof x));
  return to;
}

template <class T>
ALWAYS_INLINE Pack<T> read(const T* from) {
  return *reinterpret_cast<const typename PackType<T>::Unaligned*>(from);
}
template <class T>
ALWAYS_INLINE void write(T* to, Pack<T> x) {
  *reinterpret_cast<typename PackType<T>::Unaligned*>(to) = x;
}

template <class T>
ALWAYS_INLINE Pack<T> all(T x) {
  return x - Pack<T>{};
}

template <int... LANE>
ALWAYS_INLINE Ints counting(std::integer_sequence<int, LANE...>) {
  return Ints{LANE...};
}
ALWAYS_INLINE Ints counting_from(Index first) {
  return first + counting(std::make_integer_sequence<int, WIDTH>{});
}

ALWAYS_INLINE uint64_t or_of_lanes(Naturals x) {
  uint64_t bits = 0;
  UNROLLED for (int lane = 0; lane < WIDTH; lane++) bits |= x[lane];
  return bits;
}

}  // namespace program
