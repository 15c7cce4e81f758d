// The three kinds of matrix product in a block, each on jets. "Pairs" are matrices with a column
// for each live key, such as the scores.
#pragma once

#include "key_tiles.h"
#include "lift.h"
#include "long_sums.h"
#include "matmul.h"

// Wide pairs have left the cache by the time that they are next used.
inline void prefetch_pairs_after(Run tile, const Block& block, const JetMatrix& pairs, int term,
                                 Prefetcher& prefetcher) {
  if (block.columns() <= TILES_IN_CACHE * TILE) return;
  prefetcher.request({pairs.term(term) + tile.column(tile.keys.end), pairs.stride()}, block.rows(),
                     TILE);
}

// What a lifted result is multiplied by as it is written. A sum of many stays lifted for now.
inline Real lowering_for(const View& result, const Lift& lift) {
  return result.is_summed ? 1 : lift.inverse();
}

// A block's rows of q or of out's cotangent.
class QueryRows {
 public:
  QueryRows(const ViewJet& tensor, Index dim, Index most_rows)
      : tensor_(tensor),
        dim_(dim),
        matrix_(most_rows + COUPLES, dim),  // coupling reads past the last row
        by_halves_(COUPLES ? most_rows : 0, depth_of(dim)),
        by_rows_(COUPLES && PULLBACK ? depth_of(most_rows) : 0, dim) {}

  NEVER_INLINE void read(const Block& block, Real factor) {
    if (COUPLES) {  // its power of two rounds nothing, and keeps a product below the score
      int exponent;
      factor_ = Real(2 * __builtin_frexp(factor, &exponent));
      factor /= factor_;
    }
    const Index stride = matrix_.stride();
    for (int s = 0; s < TERMS; s++) {
      if (!tensor_[s]) continue;
      block.for_each_head([&](Index head, Range tokens, Index first_row, Index step) {
        const Rows to = {matrix_.term(s) + first_row * stride, step * stride};
        tensor_[s].read_rows(tokens, head, dim_, to, factor);
      });
      for (Index r = 0; COUPLES && r < block.rows(); r++) {
        couple_halves(matrix_.row(r)[s], dim_, by_halves_.row(r)[s]);
      }
    }
  }

  // Call this before `as_right`, once no more rows will be cleared.
  NEVER_INLINE void finish(Index rows) {
    for (int s = 0; COUPLES && s < TERMS; s++) {
      if (tensor_[s]) couple_neighbours(term(matrix_, s), rows, dim_, term(by_rows_, s));
    }
  }

  void clear_row(Index r) {
    for (int s = 0; s < TERMS; s++) fill(matrix_.row(r)[s], dim_, 0);
  }

  bool is_finite(Index rows) const {
    const Index whole = dim_ - dim_ % LANES;
    FiniteCheck check;
    for (int s = 0; s < TERMS; s++) {
      for (Index r = 0; tensor_[s] && r < rows; r++) {
        const Real* row = matrix_.row(r)[s];
        for (Index i = 0; i < whole; i += LANES) check.include(load(row + i));
        for (Index i = whole; i < dim_; i++) check.include(splat(row[i]));
      }
    }
    return check.passes();
  }

  Support support() const { return support_of(tensor_); }
  Real factor() const { return factor_; }  // what the products have yet to apply
  Left as_left(int s) const { return as_is(term(COUPLES ? by_halves_ : matrix_, s)); }
  RowsOf<const Real> as_right(int s) const {
    const Rows rows = term(COUPLES ? by_rows_ : matrix_, s);
    return {rows.data, rows.stride};
  }

 private:
  static Rows term(const JetMatrix& matrix, int s) { return {matrix.term(s), matrix.stride()}; }

  const ViewJet& tensor_;
  const Index dim_;
  JetMatrix matrix_, by_halves_, by_rows_;
  Real factor_ = 1;
};

// pairs = rows keys', in every term from `first_term` on.
NEVER_INLINE void multiply_into_pairs(const Block& block, Range part, const QueryRows& rows,
                                      KeyTiles& keys, JetMatrix& pairs, int first_term,
                                      Prefetcher& prefetcher) {
  const Support left = rows.support(), right = keys.support();
  Product product = {};
  product.rows = block.rows();
  product.depth = depth_of(keys.dim());
  product.factor = rows.factor();
  for (const Run tile : block.tiles(part)) {
    const Range padded = tile.padded();
    product.columns = padded.size();
    for (int s = first_term; s < TERMS; s++) {
      product.c = {pairs.term(s) + tile.column(padded.begin), pairs.stride()};
      product.adds = false;
      prefetch_pairs_after(tile, block, pairs, s, prefetcher);
      for (int t = 0; t <= s; t++) {
        if (!is_subset(t, s) || !left.has(t) || !right.has(s ^ t)) continue;
        product.a = rows.as_left(t);
        product.b = keys.from(s ^ t, padded.begin);
        if (COUPLES || keys.is_transposed()) {
          multiply(product, prefetcher);
        } else {
          multiply_by_transposed(product, tile.keys.end - padded.begin);
        }
        product.adds = true;
      }
      for (Index r = 0; !product.adds && r < block.rows(); r++)
        fill(product.c[r], padded.size(), 0);
    }
  }
}

// One term of pairs keys: a block's rows of out or of q's gradient.
class RowSums {
 public:
  RowSums(Index most_rows, Index dim, Lift& lift, Prefetcher& prefetcher)
      : lift_(lift),
        prefetcher_(prefetcher),
        dim_(dim),
        stride_(round_up(dim, LANES)),
        sums_(most_rows * stride_),
        totals_(most_rows * stride_),
        coupled_(COUPLES ? most_rows * TILE / 2 : 0) {}

  void compute(int term, const Block& block, Range part, const JetMatrix& pairs, Support support,
               KeyTiles& keys) {
    sum_over_tiles(term, block, part, pairs, support, keys, false);
    if (is_finite(block)) return;
    if (COUPLES) return lift_.expect_finite(false);
    // The cause may be 0 * NaN, from a key that its row does not see.
    sum_over_tiles(term, block, part, pairs, support, keys, true);
    lift_.expect_finite(is_finite(block));
  }

  void add(const Block& block, const RowSums& other) {
    add_to(sums_.data(), block.rows() * stride_, other.sums_.data(), 1);
    lift_.expect_finite(is_finite(block));
  }

  ALWAYS_INLINE void scale_row(Index r, Real factor) {
    Real* row = sums_.data() + r * stride_;
    for (Index i = 0, end = stride_; i < end; i += LANES) store(row + i, load(row + i) * factor);
  }

  void write(const Block& block, const View& target, Real factor) const {
    block.for_each_head([&](Index head, Range tokens, Index first_row, Index step) {
      const Rows from = {sums_.data() + first_row * stride_, step * stride_};
      target.write_rows(tokens, head, dim_, from, factor * lowering_for(target, lift_));
    });
  }

 private:
  static constexpr Index TILES_PER_CARRY = 32;

  NEVER_INLINE void sum_over_tiles(int term, const Block& block, Range part, const JetMatrix& pairs,
                                   Support support, KeyTiles& keys, bool skips_zeros) {
    Product product = {};
    product.rows = block.rows();
    product.columns = stride_;
    product.c = {sums_.data(), stride_};
    product.factor = 1;
    const Index count = block.rows() * stride_;
    Index tiles = 0;
    for (const Run tile : block.tiles(part)) {
      if (product.adds && ++tiles % TILES_PER_CARRY == 0) {
        carry(totals_.data(), sums_.data(), count, tiles == TILES_PER_CARRY);
      }
      const Range summed = COUPLES ? in_whole_groups(tile.keys) : tile.keys;
      product.depth = depth_of(summed.size());
      for (int t = 0; t < TERMS; t++) {
        if (!is_subset(t, term) || !support.has(t) || !keys.support().has(term ^ t)) continue;
        prefetch_pairs_after(tile, block, pairs, t, prefetcher_);
        const Rows weights = {pairs.term(t) + tile.column(tile.keys.begin), pairs.stride()};
        product.a = as_is(COUPLES ? coupled(weights, block.rows(), tile) : weights);
        product.b = keys.from(term ^ t, summed.begin);
        if (!COUPLES && skips_zeros) {
          multiply_skipping_zeros(product);
        } else {
          multiply(product, prefetcher_);
        }
        product.adds = true;
      }
    }
    if (!product.adds) fill(sums_.data(), count, 0);
    if (tiles >= TILES_PER_CARRY) add_to(sums_.data(), count, totals_.data(), 1);
  }

  static Range in_whole_groups(Range keys) {
    return {keys.begin / KEY_GROUP * KEY_GROUP, round_up(keys.end, KEY_GROUP)};
  }

  // As KeyTiles couples the keys. `weights` begins at the tile's first live key.
  Rows coupled(Rows weights, Index rows, Run tile) const {
    const Range groups = in_whole_groups(tile.keys), stored = tile.padded();
    const Rows to = {coupled_.data(), TILE / 2};
    for (Index key = groups.begin; key < groups.end; key += KEY_GROUP) {
      for (Index r = 0; r < rows; r++) {
        const auto at = [&](Index first) INLINED {
          const bool is_stored = stored.begin <= first && first < stored.end;
          return is_stored ? load(weights[r] + (first - tile.keys.begin)) : Vector{};
        };
        store(to[r] + (key - groups.begin) / 2, couple(at(key), at(key + LANES)));
      }
    }
    return to;
  }

  bool is_finite(const Block& block) const {
    return all_finite(sums_.data(), block.rows() * stride_);
  }

  Lift& lift_;
  Prefetcher& prefetcher_;
  const Index dim_, stride_;
  Buffer<Real> sums_, totals_, coupled_;
};

// One term of pairs' rows, summed over a unit's blocks: the gradient of k or v. Scratch memory
// is faster to add to, as its rows are adjacent. A backward pass sums in the gradient itself where
// that makes no difference, or where it has no room, since a training step's memory peaks there.
class KeySums {
 public:
  KeySums(int term, const Unit& unit, const View& gradient, Index dim, Index most_rows,
          Index most_keys, Index most_blocks, bool has_room, Lift& lift, Prefetcher& prefetcher)
      : term_(term),
        unit_(unit),
        gradient_(gradient),
        lift_(lift),
        prefetcher_(prefetcher),
        dim_(dim),
        padded_dim_(round_up(dim, LANES)),
        has_room_(has_room),
        scratch_(most_keys * padded_dim_),
        totals_(most_blocks >= BLOCKS_PER_CARRY ? most_keys * padded_dim_ : 0),
        coupled_(COUPLES && most_keys ? depth_of(most_rows) * TILE : 0),
        blocks_(totals_.data() ? divide_up(most_keys, TILE) : 0) {}

  NEVER_INLINE void start_unit(Range part) {
    if (!gradient_) return;
    part_ = part;
    const bool is_scattered = gradient_.stride[0] != dim_ && !stays_in_cache();
    is_in_place_ = TERMS == 1 && gradient_.is_whole_vectors(dim_) && !(is_scattered && has_room_);
    sums_ = {scratch_.data(), padded_dim_};
    if (is_in_place_) sums_ = gradient_.rows(unit_.k_tokens, unit_.kv_head);
    started_ = is_in_place_ && gradient_.is_summed ? part.end : part.begin;
    finished_ = part.begin;
    for (Index key = part.begin; totals_.data() && key < part.end; key += TILE) {
      blocks_[key / TILE] = 0;
    }
  }

  // A tile is finished while it is in the cache: by the last block, or as a window leaves it.
  NEVER_INLINE void add(const Block& block, const JetMatrix& pairs, Support support,
                        const QueryRows& rows, bool is_last) {
    if (!gradient_) return;
    // 0 * NaN would reach the keys that a row does not see. Under a lift, it fails the attempt.
    const bool skips_zeros = !lift_.is_on() && !rows.is_finite(block.rows());
    Product product = {};
    product.columns = padded_dim_;
    product.depth = depth_of(block.rows());
    product.factor = rows.factor();
    for (const Run tile : block.tiles(part_)) {
      prefetch_from(tile.keys.end);
      product.rows = tile.keys.size();
      product.c = {sums_[tile.keys.begin], sums_.stride};
      for (int t = 0; t < TERMS; t++) {
        if (!is_subset(t, term_) || !support.has(t) || !rows.support().has(term_ ^ t)) continue;
        prefetch_pairs_after(tile, block, pairs, t, prefetcher_);
        product.a = transposed(left_operand(pairs, t, block.rows(), tile));
        product.b = rows.as_right(term_ ^ t);
        product.adds = tile.keys.begin < started_;
        start_up_to(product.adds ? tile.keys.end : tile.keys.begin);
        if (!COUPLES && skips_zeros) {
          multiply_skipping_zeros(product);
        } else {
          multiply(product, prefetcher_);
        }
        started_ = max(started_, tile.keys.end);
      }
      if (totals_.data()) count_block(tile.keys.begin / TILE);
      if (is_last) finish_up_to(tile.keys.end);
    }
    finish_up_to(min(unit_.band(block.row(0).query).begin, part_.end) / TILE * TILE);
  }

  void finish_unit() {
    if (gradient_) finish_up_to(part_.end);
  }

 private:
  // Carrying takes as much memory again, which steps of up to some 10,000 tokens are spared.
  static constexpr Index BLOCKS_PER_CARRY = 256;

  Rows left_operand(const JetMatrix& pairs, int t, Index rows, Run tile) const {
    const Range padded = tile.padded();
    Rows weights = {pairs.term(t) + tile.column(padded.begin), pairs.stride()};
    if (COUPLES) {
      const Rows coupled = {coupled_.data(), TILE};
      couple_neighbours(std::exchange(weights, coupled), rows, padded.size(), coupled);
    }
    return {weights.data + (tile.keys.begin - padded.begin), weights.stride};
  }

  Range keys_of(Index tile) const { return part_.within({tile * TILE, (tile + 1) * TILE}); }
  Real* totals_of(Index key) const { return totals_.data() + key * padded_dim_; }

  void count_block(Index tile) {
    if (++blocks_[tile] % BLOCKS_PER_CARRY) return;
    const Range keys = keys_of(tile);
    start_up_to(keys.end);
    for (Index key = keys.begin; key < keys.end; key++) {
      carry(totals_of(key), sums_[key], padded_dim_, blocks_[tile] == BLOCKS_PER_CARRY);
    }
  }

  // In whole tiles.
  NEVER_INLINE void finish_up_to(Index end) {
    while (finished_ < end) {
      const Index tile = finished_ / TILE;
      const Range keys = keys_of(tile);
      start_up_to(keys.end);
      if (totals_.data() && blocks_[tile] >= BLOCKS_PER_CARRY) {
        for (Index key = keys.begin; key < keys.end; key++) {
          add_to(sums_[key], padded_dim_, totals_of(key), 1);
        }
      }
      write(keys);
      finished_ = keys.end;
    }
  }

  void write(Range keys) const {
    const Rows sums = {sums_[keys.begin], sums_.stride};
    const Real factor = lowering_for(gradient_, lift_);
    if (is_in_place_) {
      if (!gradient_.is_summed) lift_.expect_finite(scale_rows(sums, keys.size(), factor));
      return;
    }
    lift_.expect_finite(all_finite(sums.data, keys.size() * padded_dim_));
    gradient_.write_rows(keys.shifted(unit_.k_tokens.begin), unit_.kv_head, dim_, sums, factor);
  }

  // Returns whether they are finite.
  bool scale_rows(Rows sums, Index rows, Real factor) const {
    constexpr Index ROWS_AHEAD = 8;  // the processor cannot foresee rows that lie so far apart
    FiniteCheck check;
    for (Index r = 0, end = dim_; r < rows; r++) {
      for (Index i = 0; i < end; i += LANES) {
        __builtin_prefetch(sums[min(r + ROWS_AHEAD, rows - 1)] + i, 1);
        const Vector x = load(sums[r] + i);
        check.include(x);
        store(sums[r] + i, x * factor);
      }
    }
    return check.passes();
  }

  bool stays_in_cache() const { return unit_.k_tokens.size() <= TILES_IN_CACHE * TILE; }

  void start_up_to(Index end) {
    for (; started_ < end; started_++) fill(sums_[started_], padded_dim_, 0);
  }

  void prefetch_from(Index key) const {
    if (stays_in_cache()) return;
    const Index first = unit_.k_tokens.begin + key;
    const Range tokens = unit_.k_tokens.within({first, first + TILE});
    if (is_in_place_) return prefetcher_.request(gradient_, tokens, unit_.kv_head, dim_);
    prefetcher_.request(sums_[key], tokens.size() * padded_dim_);
  }

  const int term_;
  const Unit& unit_;
  const View& gradient_;
  Lift& lift_;
  Prefetcher& prefetcher_;
  const Index dim_, padded_dim_;
  const bool has_room_;
  Buffer<Real> scratch_, totals_, coupled_;
  Buffer<Index> blocks_;  // that have added to each tile, if there can be enough for a carry
  Range part_ = {};
  Rows sums_ = {};
  bool is_in_place_ = false;
  Index started_ = 0;  // the sums of later keys hold nothing yet, not even zeros
  Index finished_ = 0;
};
