// The dropout mask of dropout_hash.py.
#pragma once

#include "block.h"

class Dropout {
 public:
  Dropout(const Call& call, const Unit& unit, const Block& block, Index most_columns)
      : unit_(unit),
        block_(block),
        is_on_(call.options.dropout_p != 0),
        threshold_(int32_t(call.options.dropout_threshold)),
        kept_factor_(Real(1 / (1 - call.options.dropout_p))),
        column_hashes_(is_on_ ? most_columns : 0) {}

  void start_block() {
    if (!is_on_) return;
    const uint64_t seed = uint64_t(unit_.layout.seeds.integer());
    low_ = uint32_t(seed);
    high_ = uint32_t(seed >> 32);
    for (const Run& run : block_.runs()) {
      for (Index key = run.padded().begin; key < run.keys.end; key += LANES) {
        const Words tokens = lane_numbers<uint32_t>() + uint32_t(unit_.k_tokens.begin + key);
        store(column_hashes_.data() + run.column(key), mix(mix(tokens + high_) ^ low_) | 1);
      }
    }
  }

  // Multiplies a row by 0 where a weight is dropped, and by 1 / (1 - p) elsewhere.
  ALWAYS_INLINE void apply(Row row, JetRow x) const {
    if (is_on_) drop(row, x);
  }

 private:
  template <class T>
  static ALWAYS_INLINE T mix(T x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
  }

  NEVER_INLINE void drop(Row row, JetRow x) const {
    const uint32_t token = uint32_t(unit_.token(row)), head = uint32_t(row.head);
    const uint32_t row_hash = mix(mix(token + low_) ^ mix(head + high_)) | 1;
    const Real factor = kept_factor_;
    for (Index column = 0; column < block_.columns(); column += LANES) {
      const Words bits = load(column_hashes_.data() + column) * row_hash;
      const Flags draws = __builtin_convertvector(bit_cast<VectorOf<int32_t>>(bits), Flags);
      x.set(column, only_where(draws >= threshold_, x.at(column) * factor));
    }
  }

  const Unit& unit_;
  const Block& block_;
  const bool is_on_;
  const int32_t threshold_;
  const Real kept_factor_;
  Buffer<uint32_t> column_hashes_;
  uint32_t low_ = 0, high_ = 0;
};
