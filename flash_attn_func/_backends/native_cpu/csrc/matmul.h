// The matrix product, blocked for registers.
#pragma once

#include "couples.h"
#include "prefetcher.h"

// The left operand is read one number at a time, so it may have any strides.
struct Left {
  const Real* data;
  Index row_stride, depth_stride;
};

inline Left as_is(Rows matrix) { return {matrix.data, matrix.stride, 1}; }
inline Left transposed(Rows matrix) { return {matrix.data, 1, matrix.stride}; }

// C = A B, or C += A B. `columns` is a whole number of vectors, and `depth` is not 0.
struct Product {
  Index rows, columns, depth;
  Left a;
  RowsOf<const Real> b;
  Rows c;
  bool adds;
  Real factor;  // of A B, only with couples, which a scale would round
};

constexpr int PANEL_VECTORS = VECTOR_REGISTERS / 8;
constexpr Index STEPS_PER_PREFETCH = 8 / PANEL_VECTORS;  // about 50 vector multiplications
constexpr Index PANEL_DEPTH = 96;  // keeps a panel of B in the first-level cache

template <int ROWS, int VECTORS>
ALWAYS_INLINE void multiply_in_registers(const Product& p, Index first_row,
                                         Prefetcher& prefetcher) {
  // An address reaches three rows. Left to itself, GCC keeps an offset for each, and spills some.
  constexpr int REACH = 3, BASES = (ROWS + REACH - 1) / REACH;
  const Index row_stride = p.a.row_stride, a_step = p.a.depth_stride, b_step = p.b.stride;
  const Real *a[BASES], *b = p.b.data;
  UNROLLED for (int i = 0; i < BASES; i++) a[i] = p.a.data + (first_row + i * REACH) * row_stride;
  Vector sums[ROWS][VECTORS] = {};
  const auto step = [&]() INLINED {
    Vector b_row[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) b_row[v] = load(b + v * LANES);
    UNROLLED for (int r = 0; r < ROWS; r++) {
      const Vector factor = broadcast(a[r / REACH] + r % REACH * row_stride);
      UNROLLED for (int v = 0; v < VECTORS; v++) add_product(sums[r][v], factor, b_row[v]);
    }
    UNROLLED for (const Real*& base : a) {
      base += a_step;
      __asm__("" : "+r"(base));
    }
    b += b_step;
  };
  Index remaining = p.depth;
  while (ROWS > 4 && remaining >= STEPS_PER_PREFETCH && prefetcher.has_pending()) {
    Strip strip = prefetcher.take(remaining / STEPS_PER_PREFETCH);
    remaining -= strip.pieces * STEPS_PER_PREFETCH;
    do {
      strip.fetch_one();
      IN_TWOS for (int i = 0; i < STEPS_PER_PREFETCH; i++) step();
    } while (--strip.pieces);
  }
  IN_TWOS for (; remaining; remaining--) step();

  Real* c = p.c[first_row];
  const Index c_stride = p.c.stride;
  const bool adds = p.adds;
  const Real factor = p.factor;
  UNROLLED for (int r = 0; r < ROWS; r++, c += c_stride) {
    UNROLLED for (int v = 0; COUPLES && v < VECTORS; v++) sums[r][v] *= factor;
    if (adds) {
      UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += load(c + v * LANES);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) store(c + v * LANES, sums[r][v]);
  }
}

template <int VECTORS>
NEVER_INLINE void multiply_panel(const Product& p, Prefetcher& prefetcher) {
  if constexpr (VECTORS > 1) {
    if (p.columns < VECTORS * LANES) return multiply_panel<VECTORS - 1>(p, prefetcher);
  }
  constexpr int ROWS = VECTORS <= PANEL_VECTORS / 2 ? 8 : 6;
  Index row = 0;
  for (; row + ROWS <= p.rows; row += ROWS)
    multiply_in_registers<ROWS, VECTORS>(p, row, prefetcher);
  for (; row + 4 <= p.rows; row += 4) multiply_in_registers<4, VECTORS>(p, row, prefetcher);
  for (; row < p.rows; row++) multiply_in_registers<1, VECTORS>(p, row, prefetcher);
}

// A row by itself needs many vectors of sums, or each multiplication would wait for the last.
template <int VECTORS>
NEVER_INLINE void multiply_row_by_row(Product p, Prefetcher& prefetcher) {
  constexpr Index WIDTH = VECTORS * LANES;
  for (; p.columns >= WIDTH; p.columns -= WIDTH, p.b.data += WIDTH, p.c.data += WIDTH) {
    for (Index row = 0; row < p.rows; row++) multiply_in_registers<1, VECTORS>(p, row, prefetcher);
  }
  if constexpr (VECTORS > 1) {
    if (p.columns) multiply_row_by_row<VECTORS / 2>(p, prefetcher);
  }
}

NEVER_INLINE void multiply(const Product& whole, Prefetcher& prefetcher) {
  if (whole.rows < 4) return multiply_row_by_row<8>(whole, prefetcher);
  const Index step = whole.depth <= PANEL_DEPTH ? PANEL_DEPTH : 64;
  Product panel = whole;
  for (Index column = 0; column < whole.columns; column += PANEL_VECTORS * LANES) {
    for (Index start = 0; start < whole.depth; start += step) {
      panel.columns = whole.columns - column;
      panel.depth = min(step, whole.depth - start);
      panel.a.data = whole.a.data + start * whole.a.depth_stride;
      panel.b.data = whole.b[start] + column;
      panel.c.data = whole.c.data + column;
      panel.adds = whole.adds || start > 0;
      multiply_panel<PANEL_VECTORS>(panel, prefetcher);
    }
  }
}

// With B's transpose in its place, which has `b_rows` rows. The last of them stands in for any
// further columns of C. Both operands' rows are contiguous, and padded with zeros to whole vectors.
NEVER_INLINE void multiply_by_transposed(const Product& p, Index b_rows) {
  for (Index column = 0; column < p.columns; column += LANES) {
    const Real* b[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) b[i] = p.b[min(column + i, b_rows - 1)];
    for (Index row = 0; row < p.rows; row++) {
      Vector sums[LANES] = {};
      for (Index d = 0; d < p.depth; d += LANES) {
        const Vector a = load(p.a.data + row * p.a.row_stride + d);
        UNROLLED for (int i = 0; i < LANES; i++) sums[i] += a * load(b[i] + d);
      }
      const Vector total = sums_of_lanes(sums);
      store(p.c[row] + column, p.adds ? load(p.c[row] + column) + total : total);
    }
  }
}

// Here a zero in A gives zero even against NaN or infinity. Several times slower.
NEVER_INLINE void multiply_skipping_zeros(const Product& p) {
  for (Index row = 0; row < p.rows; row++) {
    for (Index column = 0; column < p.columns; column += LANES) {
      Vector sum = {};
      for (Index i = 0; i < p.depth; i++) {
        const Vector factor = splat(p.a.data[row * p.a.row_stride + i * p.a.depth_stride]);
        sum += factor * (factor != 0 ? load(p.b[i] + column) : Vector{});
      }
      store(p.c[row] + column, p.adds ? load(p.c[row] + column) + sum : sum);
    }
  }
}
