// Which pairs of a block mask_mod shows, and which may be faults. Bounds settle whole ranges of
// tiles, so only the tiles that they leave open have their pairs visited.
#pragma once

#include "block.h"
#include "program_frame.h"

namespace program {

using Bits = uint64_t;  // one for each key of a tile
static_assert(TILE == 64);

// Of some keys, all in the tile that starts at `first_key`.
inline Bits bits_of(Range keys, Index first_key) {
  return keys.empty() ? 0 : ~Bits{} >> (TILE - keys.size()) << (keys.begin - first_key);
}

template <class Formulas>
class Survey {
 public:
  Survey(const Unit& unit, const Block& block, const Frame* frames, Index most_rows, Index keys)
      : unit_(unit),
        block_(block),
        frames_(frames),
        tiles_(divide_up(keys, TILE)),
        verdicts_(tiles_),
        shown_(Formulas::HAS_MASK ? most_rows * tiles_ : 0) {}

  Range start_block(Range band) {
    if constexpr (!Formulas::HAS_MASK && !Formulas::HAS_FAULT) return band;
    band_ = band;
    may_show_ = {band.end, band.begin};
    may_fault_ = false;
    judge({band.begin / TILE, divide_up(band.end, TILE)});
    return band.within(may_show_);
  }

  Range trimmed(Range keys) {
    const Index tile = keys.begin / TILE, first_key = tile * TILE;
    if (!Formulas::HAS_MASK || verdicts_[tile].shows_all) return keys;
    if (!verdicts_[tile].may_show) return {};
    Bits any = 0, row_bits = 0;
    for (Index r = 0; r < block_.rows(); r++) {
      if (Formulas::SURVEY_READS_HEAD || r == 0 || block_.row(r).query != block_.row(r - 1).query) {
        row_bits = holding<Formulas::visible>(r, first_key);
      }
      any |= shown_[r * tiles_ + tile] = row_bits;
    }
    any &= bits_of(keys, first_key);
    if (!any) return {};
    return {first_key + __builtin_ctzll(any), first_key + TILE - __builtin_clzll(any)};
  }

  bool has_fault(Index r, const Real* bias) const {
    if (!Formulas::HAS_FAULT || !may_fault_) return false;
    const Range band = unit_.band(block_.row(r).query);
    for (const Run part : block_.tiles()) {
      const Index tile = part.keys.begin / TILE, first_key = tile * TILE;
      if (!verdicts_[tile].may_fault) continue;
      Bits faults = holding<Formulas::fault>(r, first_key);
      faults &= shown(r, tile) & bits_of(band.within(part.keys), first_key);
      for (; faults; faults &= faults - 1) {
        const Index key = first_key + __builtin_ctzll(faults);
        if (!bias || bias[part.column(key)] != -INFINITE) return true;
      }
    }
    return false;
  }

  void hide(Index r, Real* scores) const {
    if constexpr (!Formulas::HAS_MASK) return;
    using Lanes = VectorOf<std::conditional_t<IS_DOUBLE, uint64_t, uint32_t>>;
    using Lane = std::decay_t<decltype(Lanes{}[0])>;
    const Lanes lane_bits = (Lanes{} + 1) << lane_numbers<Lane>();
    for (const Run part : block_.tiles()) {
      const Bits bits = shown(r, part.keys.begin / TILE);
      if (bits == ~Bits{}) continue;
      for (Index key = part.padded().begin; key < part.keys.end; key += LANES) {
        Real* some = scores + part.column(key);
        const Lanes is_shown = lane_bits & Lane(bits >> (key & (TILE - 1)));
        store(some, is_shown != 0 ? load(some) : splat(-INFINITE));
      }
    }
  }

  const Frame& frame_of(Row row) const { return frames_[row.head - frames_[0].head]; }

 private:
  struct Verdict {
    bool may_show, shows_all, may_fault;
  };

  Bits shown(Index r, Index tile) const {
    return !Formulas::HAS_MASK || verdicts_[tile].shows_all ? ~Bits{} : shown_[r * tiles_ + tile];
  }

  template <Bools (*CONDITION)(const Place&)>
  ALWAYS_INLINE Bits holding(Index r, Index first_key) const {
    const Row row = block_.row(r);
    Place at(frame_of(row), row.query, first_key);
    Naturals bits = {}, lane_bits = all<Bits>(1) << Naturals(counting_from(0));
    for (Index i = 0; i < TILE / WIDTH; i++, at.advance(), lane_bits <<= WIDTH) {
      bits |= Naturals(CONDITION(at)) & lane_bits;
    }
    return or_of_lanes(bits);
  }

  // Gives each lane a part of the tiles, and looks closer at the parts that stay open.
  NEVER_INLINE void judge(Range tiles) {
    Index step = 1;
    while (step * WIDTH < tiles.size()) step *= WIDTH;
    const Ints parts = min(counting_from(0), all(divide_up(tiles.size(), step) - 1));
    const Verdicts verdicts = bound((tiles.begin + parts * step) * TILE, step * TILE);
    for (Index lane = 0, first = tiles.begin; first < tiles.end; lane++, first += step) {
      const Range part = {first, min(first + step, tiles.end)};
      const bool may_show = verdicts.may_show[lane], shows_all = verdicts.shows_all[lane];
      const bool may_fault = may_show && verdicts.may_fault[lane];
      if (part.size() > 1 && may_show && (may_fault || !shows_all)) {
        judge(part);
        continue;
      }
      may_fault_ |= may_fault;
      if (may_show) may_show_ = {min(may_show_.begin, part.begin * TILE), part.end * TILE};
      for (Index tile = part.begin; tile < part.end; tile++) {
        verdicts_[tile] = {may_show, shows_all, may_fault};
      }
    }
  }

  NEVER_INLINE Verdicts bound(Ints first_keys, Index count) const {
    const Ints lowest = all(band_.begin), highest = all(band_.end - 1);
    const Rectangles rectangles = {
        all(block_.row(0).query), all(block_.row(block_.rows() - 1).query),
        clamp(first_keys, lowest, highest), clamp(first_keys + (count - 1), lowest, highest)};
    Verdicts total = {Bools{}, ~Bools{}, Bools{}};
    for (Index member = 0; member < (Formulas::SURVEY_READS_HEAD ? unit_.group : 1); member++) {
      Place at(frames_[member], 0, 0);
      at.scan_limit = 4 * count;  // a small part of a rectangle's pairs
      const Verdicts own = Formulas::bound(at, rectangles);
      total.may_show |= own.may_show;
      total.shows_all &= own.shows_all;
      total.may_fault |= own.may_fault;
    }
    return total;
  }

  const Unit& unit_;
  const Block& block_;
  const Frame* const frames_;
  const Index tiles_;
  Buffer<Verdict> verdicts_;
  Buffer<Bits> shown_;  // by row and tile, where the bounds leave that open
  Range band_ = {}, may_show_ = {};
  bool may_fault_ = false;
};

}  // namespace program
