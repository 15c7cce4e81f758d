// A block: some rows of a unit, with all the keys that they see. Each softmax is whole within it.
#pragma once

#include "buffer.h"
#include "unit.h"

constexpr Index TILE = 64;  // keys are surveyed, copied and multiplied in tiles of this many
constexpr Index TILES_IN_CACHE = 8;  // so few stay in the second-level cache between blocks

// Consecutive live keys. Their columns in the block are padded to whole vectors on both sides.
struct Run {
  Range keys;
  Index shift;  // a key's column, less the key

  Index column(Index key) const { return key + shift; }
  Range padded() const { return {keys.begin / LANES * LANES, round_up(keys.end, LANES)}; }
};

// Iterates over the parts of runs that lie in one tile each. `keys` must not cut through a tile.
class Tiles {
 public:
  Tiles(const Run* first, const Run* end, Range keys) : run_(first), end_(end), limit_(keys.end) {
    while (run_ != end_ && run_->keys.end <= keys.begin) run_++;
    if (run_ != end_) key_ = max(run_->keys.begin, keys.begin);
  }
  Tiles begin() const { return *this; }
  const Run* end() const { return end_; }
  bool operator!=(const Run* end) const { return run_ != end && key_ < limit_; }
  Run operator*() const { return {{key_, min(run_->keys.end, tile_end())}, run_->shift}; }
  void operator++() {
    key_ = tile_end();
    if (key_ >= run_->keys.end && ++run_ != end_) key_ = run_->keys.begin;
  }

 private:
  Index tile_end() const { return (key_ / TILE + 1) * TILE; }

  const Run *run_, *end_;
  Index key_ = 0, limit_;
};

class Block {
 public:
  struct Runs {
    const Run *first, *last;
    const Run* begin() const { return first; }
    const Run* end() const { return last; }
  };

  Block(const Unit& unit, Index most_rows, Index most_columns)
      : unit_(unit), row_(most_rows), run_(most_columns / TILE + 2) {}

  // Starts a block that has no keys yet.
  void start(Range range) {
    range_ = range;
    runs_ = columns_ = 0;
    const Index group = unit_.group, first_head = unit_.kv_head * group;
    auto [query, member] = divide(range.begin, group);
    for (Index r = 0; r < range.size(); r++) {
      row_[r] = {query, first_head + member};
      if (++member == group) member = 0, query++;
    }
  }

  // Keys come in order. Those in neighbouring tiles join one run, with any hole between them.
  void add_keys(Range keys) {
    if (runs_ == 0 || keys.begin / TILE > (run_[runs_ - 1].keys.end - 1) / TILE + 1) {
      run_[runs_++] = {keys, columns_ - keys.begin / LANES * LANES};
    }
    Run& run = run_[runs_ - 1];
    run.keys.end = keys.end;
    columns_ = run.column(run.padded().end);
  }

  // Calls visit(head, its tokens, its first row, the step to its next row).
  template <class Visit>
  ALWAYS_INLINE void for_each_head(Visit visit) const {
    const Row last = row_[rows() - 1];
    for (Index r = 0; r < min(rows(), unit_.group); r++) {
      const Index end = unit_.token(last) + (row_[r].head <= last.head);
      visit(row_[r].head, Range{unit_.token(row_[r]), end}, r, unit_.group);
    }
  }

  Index first_row() const { return range_.begin; }  // among the unit's
  Index rows() const { return range_.size(); }
  Index columns() const { return columns_; }
  Row row(Index r) const { return row_[r]; }
  Runs runs() const { return {run_.data(), run_.data() + runs_}; }
  Tiles tiles(Range keys) const { return {run_.data(), run_.data() + runs_, keys}; }
  Tiles tiles() const { return tiles({0, unit_.k_tokens.size()}); }

  // The first key of the tile that a column lies in, or 0 if there is no such column.
  Index tile_start(Index column) const {
    for (const Run& run : runs()) {
      if (column < run.column(run.padded().end)) return (column - run.shift) / TILE * TILE;
    }
    return 0;
  }

 private:
  const Unit& unit_;
  Buffer<Row> row_;
  Buffer<Run> run_;
  Range range_ = {};
  Index runs_ = 0, columns_ = 0;
};
