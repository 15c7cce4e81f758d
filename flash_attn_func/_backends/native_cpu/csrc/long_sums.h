// A running sum drops every term below its last place, so its error grows with its length. A long
// sum here is a short running one, which is carried into a total now and then, as in Kahan's
// method.
#pragma once

#include "jet.h"

// Moves `recent` into `total`, but for the part that rounding would drop.
ALWAYS_INLINE void carry(Vector& total, Vector& recent) {
  const Vector sum = total + recent;
  recent = sum - sum == 0 ? recent - (sum - total) : Vector{};  // an infinity must not become NaN
  total = sum;
}

ALWAYS_INLINE void carry(VectorJet& total, VectorJet& recent) {
  UNROLLED for (int s = 0; s < TERMS; s++) carry(total[s], recent[s]);
}

// The same in memory, for whole vectors. Before the first carry, `totals` may hold anything.
inline void carry(Real* totals, Real* recents, Index count, bool is_first) {
  for (Index i = 0; i < count; i += LANES) {
    Vector total = is_first ? Vector{} : load(totals + i), recent = load(recents + i);
    carry(total, recent);
    store(totals + i, total);
    store(recents + i, recent);
  }
}

// For each lane, the sum of term(column) over a row's vectors, in order.
template <class Term>
ALWAYS_INLINE auto sum_over_columns(Range columns, Term term) {
  constexpr Index COLUMNS_PER_CARRY = 32 * LANES;
  decltype(term(0)) total = {}, recent = {};
  for (Index column = columns.begin;; carry(total, recent)) {
    const Index end = min(column + COLUMNS_PER_CARRY, columns.end);
    for (; column < end; column += LANES) recent = recent + term(column);
    if (end == columns.end) return total + recent;
  }
}
