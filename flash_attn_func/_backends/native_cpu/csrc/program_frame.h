// What generated formulas can reach. A value that varies along one axis alone is computed once for
// each head of a unit, and kept in a table: see hoisting.py.
#pragma once

#include "jet.h"
#include "program_boxes.h"
#include "program_operations.h"

namespace program {

enum Axis { HEAD, QUERY, KEY, DIAGONAL, AXES };  // a pair's diagonal is key - query

constexpr int GRADIENT = MOST_TERMS;  // in place of a term

// One head of a unit.
struct Frame {
  const Captured (*tensors)[MOST_TERMS + 1];
  BoxScanner* scanner;
  const double* floats;
  const Index* integers;
  Index batch, head;
  char* tables;
  Index table_bytes;
  Index first[AXES];  // the position at which a table starts
};

// Some pairs of one row, or some entries of the tables along one axis.
struct Place : Frame {
  Index query, key;  // of the first lane
  Ints queries, keys;
  Index scan_limit = 256;  // the largest box that is worth scanning

  ALWAYS_INLINE Place(const Frame& frame, Index first_query, Index first_key)
      : Frame(frame), query(first_query), queries(all(first_query)) {
    move_to(first_key);
  }
  ALWAYS_INLINE void move_to(Index first_key) { key = first_key, keys = counting_from(first_key); }
  ALWAYS_INLINE void advance() { key += WIDTH, keys += WIDTH; }

  template <class T>
  ALWAYS_INLINE T* entry(Axis axis, int table) const {
    const Index positions[] = {0, query, key, key - query};
    return reinterpret_cast<T*>(tables + table * table_bytes) + (positions[axis] - first[axis]);
  }
  template <class T>
  ALWAYS_INLINE Pack<T> get(Axis axis, int table) const {
    return axis == QUERY ? all(*entry<T>(axis, table)) : read(entry<T>(axis, table));
  }
  template <class T>
  ALWAYS_INLINE void set(Axis axis, int table, Pack<T> x) const {
    write(entry<T>(axis, table), x);
  }

  // For a table in which a gradient gathers.
  ALWAYS_INLINE Doubles sum(Axis axis, int table) const { return get<double>(axis, table); }
  ALWAYS_INLINE void clear(Axis axis, int table) const { set<double>(axis, table, Doubles{}); }
  template <class Floating>
  BULKY void add(Axis axis, int table, Floating x) const {
    set<double>(axis, table, sum(axis, table) + converted<Doubles>(x));
  }
};

// The scratch memory of some pairs of one row.
struct Pairs {
  JetRow scores, d_scores;
  const Real* weights;
  Index column;

  ALWAYS_INLINE Reals score(int s) const { return read(scores[s] + column); }
  ALWAYS_INLINE Reals d_score(int s) const { return read(d_scores[s] + column); }
  ALWAYS_INLINE Reals weight() const { return read(weights + column); }
  ALWAYS_INLINE void set_score(int s, Reals x) const { write(scores[s] + column, x); }
  ALWAYS_INLINE void set_d_score(int s, Reals x) const { write(d_scores[s] + column, x); }
};

// A rectangle of pairs in each lane, with its last row and key, and what its bounds tell.
struct Rectangles {
  Ints query_low, query_high, key_low, key_high;
};
struct Verdicts {
  Bools may_show, shows_all, may_fault;
};

}  // namespace program
