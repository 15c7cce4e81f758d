// Which keys a block sees, and the bias that the mask and the segments give each of its rows.
#pragma once

#include "program.h"

class Visibility {
 public:
  Visibility(const Call& call, const Unit& unit, Program* program, Index most_columns)
      : unit_(unit),
        program_(program),
        has_bias_(call.inputs[0].mask || call.layout.q_segments),
        bias_(has_bias_ ? most_columns : 0),
        tile_ids_(call.layout.q_segments ? divide_up(call.options.longest_k, TILE) : 0) {}

  bool has_bias() const { return has_bias_; }

  void start_unit() {
    if (!unit_.layout.kv_segments) return;
    for (Index key = 0; key < unit_.k_tokens.size(); key++) {
      if (key % TILE == 0) tile_ids_[key / TILE] = {};
      tile_ids_[key / TILE].include(unit_.layout.kv_segments.integer(key));
    }
  }

  // Adds the live keys to a new block. Reads the mask only within the window.
  void survey(Block& block) {
    bias_is_valid_ = false;
    const Range top = unit_.band(block.row(0).query);
    const Range bottom = unit_.band(block.row(block.rows() - 1).query);
    Range band = {top.begin, bottom.end};
    const bool has_padding = has_bias_ || program_ || band.begin % LANES || band.end % LANES;
    has_edges_ = has_padding || top.begin != bottom.begin || top.end != bottom.end;
    if (band.empty()) return;
    if (!has_bias_ && !program_) return block.add_keys(band);
    if (program_) band = program_->start_block(band);
    if (band.empty()) return;
    IdBounds ids;
    for (Index r = 0; r < block.rows(); r++) ids.include(source_of(block.row(r)).segment);
    for (Index tile = band.begin / TILE; tile * TILE < band.end; tile++) {
      if (unit_.layout.kv_segments && !ids.overlaps(tile_ids_[tile])) continue;
      Range keys = band.within({tile * TILE, (tile + 1) * TILE});
      if (program_) keys = program_->trimmed(keys);
      if (has_bias_ && !keys.empty()) keys = trimmed(block, keys);
      if (!keys.empty()) block.add_keys(keys);
    }
  }

  // For each column, the mask's value, or -inf if the mask or the segments hide the key.
  const Real* bias(const Block& block, Row row) {
    const Source source = source_of(row);
    if (!bias_is_valid_ || !(source == bias_source_)) {
      for (const Run& run : block.runs()) {
        const Range keys = {run.padded().begin, run.keys.end};
        read_bias(source, keys, bias_.data() + run.column(keys.begin));
      }
      bias_source_ = source;
      bias_is_valid_ = true;
    }
    return bias_.data();
  }

  // Sets the scores outside the row's window, and those of the padding, to -inf.
  ALWAYS_INLINE void hide_outside_band(const Block& block, Row row, Real* scores) const {
    if (!has_edges_) return;
    const Range band = unit_.band(row.query);
    for (const Run& run : block.runs()) {
      const Range all = run.padded(), seen = band.within(run.keys);
      for (Index key = all.begin; key < min(seen.begin, all.end); key += LANES) {
        hide(scores + run.column(key), lane_numbers() < Real(seen.begin - key));
      }
      for (Index key = all.end - LANES; key + LANES > max(seen.end, all.begin); key -= LANES) {
        hide(scores + run.column(key), lane_numbers() >= Real(seen.end - key));
      }
    }
  }

 private:
  // All that a row's bias depends on. Under a padding mask, every row has the same.
  struct Source {
    const char* mask;
    Index segment;
    bool operator==(const Source& other) const {
      return mask == other.mask && segment == other.segment;
    }
  };

  // Of the segment ids that are not padding.
  struct IdBounds {
    Index lowest = INT64_MAX, highest = -1;
    void include(Index id) {
      if (id >= 0) lowest = min(lowest, id), highest = max(highest, id);
    }
    bool overlaps(IdBounds other) const {
      return max(lowest, other.lowest) <= min(highest, other.highest);
    }
  };

  static ALWAYS_INLINE void hide(Real* scores, Flags hidden) {
    store(scores, hidden ? splat(-INFINITE) : load(scores));
  }

  Source source_of(Row row) const {
    const View &mask = unit_.inputs.mask[0], &segments = unit_.layout.q_segments;
    return {mask ? mask.address(row.head, row.query) : nullptr,
            segments ? segments.integer(row.query) : 0};
  }

  NEVER_INLINE void read_bias(Source source, Range keys, Real* bias) const {
    const View &mask = unit_.inputs.mask[0], &segments = unit_.layout.kv_segments;
    if (source.segment < 0) return fill(bias, keys.size(), -INFINITE);
    if (mask) {
      mask.read(source.mask + keys.begin * mask.stride[2] * mask.item_size, keys.size(), bias);
    } else {
      fill(bias, keys.size(), 0);
    }
    if (!segments) return;
    for (Index i = 0; i < keys.size(); i++) {
      const Real choices[] = {-INFINITE, bias[i]};  // a branch would mispredict on mixed ids
      bias[i] = choices[segments.integer(keys.begin + i) == source.segment];
    }
  }

  // From the first to the last of these keys, all in one tile, that some row's bias allows.
  Range trimmed(const Block& block, Range keys) const {
    alignas(CACHE_LINE) Real bias[TILE], seen[TILE] = {};
    const Index count = keys.size();
    for (Index r = 0; r < block.rows() && !(seen[0] != 0 && seen[count - 1] != 0); r++) {
      const Source source = source_of(block.row(r));
      if (r > 0 && source == source_of(block.row(r - 1))) continue;
      read_bias(source, keys, bias);
      for (Index i = 0; i < count; i += LANES) {
        store(seen + i, load(bias + i) == -INFINITE ? load(seen + i) : splat(1));
      }
    }
    Range live = {0, count};
    while (!live.empty() && seen[live.begin] == 0) live.begin++;
    while (!live.empty() && seen[live.end - 1] == 0) live.end--;
    return {keys.begin + live.begin, keys.begin + live.end};
  }

  const Unit& unit_;
  Program* const program_;
  const bool has_bias_;
  Buffer<Real> bias_;
  Source bias_source_ = {};
  bool bias_is_valid_ = false;
  bool has_edges_ = true;
  Buffer<IdBounds> tile_ids_;
};
