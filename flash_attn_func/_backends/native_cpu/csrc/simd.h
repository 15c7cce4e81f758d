// Vectors of any width, over the vector types of GCC and Clang.
#pragma once

#include <type_traits>
#include <utility>

#include "integers.h"

constexpr int LANES = VECTOR_BYTES / sizeof(Real);
constexpr bool IS_DOUBLE = std::is_same_v<Real, double>;
constexpr Real INFINITE = __builtin_inff();
constexpr Index REAL_BYTES = sizeof(Real), CACHE_LINE = 64;

template <class T, int COUNT = LANES>
struct VectorType {
  typedef T Type __attribute__((vector_size(COUNT * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(COUNT * sizeof(T)), aligned(sizeof(T))));
};
template <class T>
using VectorOf = typename VectorType<T>::Type;

using Vector = VectorOf<Real>;
using Flags = decltype(Vector{} < Vector{});  // all ones in the lanes where a comparison holds
using EachLane = std::make_integer_sequence<int, LANES>;

// Contiguous rows, some distance apart.
template <class T>
struct RowsOf {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + row * stride; }
};
using Rows = RowsOf<Real>;

template <class To, class From>
ALWAYS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
ALWAYS_INLINE VectorOf<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorType<T>::Unaligned*>(from);
}
template <class T>
ALWAYS_INLINE void store(T* to, VectorOf<T> x) {
  *reinterpret_cast<typename VectorType<T>::Unaligned*>(to) = x;
}

ALWAYS_INLINE Vector splat(Real x) { return x - Vector{}; }
ALWAYS_INLINE Vector abs(Vector x) { return max(x, -x); }

// `count` is rounded up to whole vectors.
ALWAYS_INLINE void fill(Real* to, Index count, Real value) {
  for (Index i = 0; i < count; i += LANES) store(to + i, splat(value));
}

template <class T, int... LANE>
ALWAYS_INLINE VectorOf<T> lane_numbers(std::integer_sequence<int, LANE...>) {
  return VectorOf<T>{T(LANE)...};
}
template <class T = Real>
ALWAYS_INLINE VectorOf<T> lane_numbers() {
  return lane_numbers<T>(EachLane{});
}

// Lanes of a, or of b from LANES on.
template <int... SOURCE>
ALWAYS_INLINE Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, SOURCE...);
#else
  return __builtin_shuffle(a, b, Flags{SOURCE...});
#endif
}

template <int STEP, class Combine, int... LANE>
ALWAYS_INLINE Real reduce(Vector x, Combine combine, std::integer_sequence<int, LANE...> lanes) {
  if constexpr (STEP == 0) {
    return x[0];
  } else {
    return reduce<STEP / 2>(combine(x, shuffle<(LANE ^ STEP)...>(x, x)), combine, lanes);
  }
}
ALWAYS_INLINE Real sum_of_lanes(Vector x) {
  return reduce<LANES / 2>(x, [](Vector a, Vector b) { return a + b; }, EachLane{});
}
ALWAYS_INLINE Real max_of_lanes(Vector x) {
  return reduce<LANES / 2>(x, [](Vector a, Vector b) { return max(a, b); }, EachLane{});
}

// Swaps the off-diagonal blocks of side STEP, then those within each block.
template <int STEP, int... LANE>
ALWAYS_INLINE void transpose(Vector (&rows)[LANES], std::integer_sequence<int, LANE...> lanes) {
  if constexpr (STEP > 0) {
    UNROLLED for (int i = 0; i < LANES; i++) {
      if (i & STEP) continue;
      const Vector upper = rows[i], lower = rows[i | STEP];
      rows[i] = shuffle<(LANE & STEP ? LANES + LANE - STEP : LANE)...>(upper, lower);
      rows[i | STEP] = shuffle<(LANE & STEP ? LANES + LANE : LANE + STEP)...>(upper, lower);
    }
    transpose<STEP / 2>(rows, lanes);
  }
}
ALWAYS_INLINE void transpose(Vector (&rows)[LANES]) { transpose<LANES / 2>(rows, EachLane{}); }

// Lane i of the result is the sum of the lanes of rows[i]. Each step halves the rows.
template <int STEP, int... LANE>
ALWAYS_INLINE Vector sums_of_lanes(Vector (&rows)[LANES],
                                   std::integer_sequence<int, LANE...> lanes) {
  if constexpr (STEP == 0) {
    return rows[0];
  } else {
    UNROLLED for (int i = 0; i < STEP; i++) {
      const Vector upper = rows[i], lower = rows[i + STEP];
      rows[i] = shuffle<(LANE & STEP ? LANES + LANE - STEP : LANE)...>(upper, lower) +
                shuffle<(LANE & STEP ? LANES + LANE : LANE + STEP)...>(upper, lower);
    }
    return sums_of_lanes<STEP / 2>(rows, lanes);
  }
}
ALWAYS_INLINE Vector sums_of_lanes(Vector (&rows)[LANES]) {
  return sums_of_lanes<LANES / 2>(rows, EachLane{});
}
