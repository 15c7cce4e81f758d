// Tiles of k or v in the form that products read: contiguous, padded, and of the accumulation
// type. A tile is copied when a block first needs it, and kept for later blocks if there is room.
#pragma once

#include "block.h"
#include "prefetcher.h"

class KeyTiles {
 public:
  enum Form { BY_KEY, TRANSPOSED };  // [key][dim] or [dim][key]

  KeyTiles(const Unit& unit, const ViewJet& tensor, Index dim, Form form, Index slots,
           Prefetcher& prefetcher)
      : unit_(unit),
        tensor_(tensor),
        prefetcher_(prefetcher),
        dim_(dim),
        padded_dim_(round_up(dim, LANES)),
        form_(form),
        slots_(slots),
        tiles_(TERMS * slots * TILE * padded_dim_),
        contents_(TERMS * slots),
        staging_(form == TRANSPOSED && slots ? LANES * padded_dim_ : 0) {
    for (Index slot = 0; slot < TERMS * slots; slot++) contents_[slot] = {};
  }

  Index dim() const { return dim_; }
  Index stride() const { return form_ == BY_KEY ? padded_dim_ : TILE; }
  Support support() const { return support_of(tensor_); }

  // Term s, from `key` to the end of its tile.
  NEVER_INLINE const Real* from(int s, Index key) {
    const Index tile = key / TILE, slot = slot_of(s, tile);
    const Contents wanted = contents_of(s, tile);
    const bool is_new = !(contents_[slot] == wanted);
    if (is_new) {
      contents_[slot] = wanted;
      copy(tensor_[s], tokens_of(tile), data(slot));
    }
    if (is_new || tile != latest_[s]) prefetch_after(s, tile, is_new);
    latest_[s] = tile;
    return data(slot) + key % TILE * (form_ == BY_KEY ? padded_dim_ : 1);
  }

 private:
  // With fewer, as in decoding, the products end before they have prefetched the next tile.
  static constexpr Index ROWS_TO_HIDE_A_FETCH = 16;

  struct Contents {
    const char* source;
    Index keys;
    bool operator==(const Contents& other) const {
      return source == other.source && keys == other.keys;
    }
  };

  Range tokens_of(Index tile) const {
    const Index first = unit_.k_tokens.begin + tile * TILE;
    return unit_.k_tokens.within({first, first + TILE});
  }
  Contents contents_of(int s, Index tile) const {
    return {tensor_[s].address(tokens_of(tile).begin, unit_.kv_head), tokens_of(tile).size()};
  }
  Index slot_of(int s, Index tile) const { return s * slots_ + divide(tile, slots_).remainder; }
  Real* data(Index slot) const { return tiles_.data() + slot * TILE * padded_dim_; }

  // The next tile is most likely wanted next, and after the last one the next unit's first.
  void prefetch_after(int s, Index tile, bool is_new) const {
    if (tokens_of(tile + 1).empty()) {
      if (!is_new) return;
      prefetcher_.request(unit_.in_next_unit(tensor_[s], 1), tokens_of(0), unit_.kv_head, dim_);
    } else if (!(contents_[slot_of(s, tile + 1)] == contents_of(s, tile + 1))) {
      prefetcher_.request(tensor_[s], tokens_of(tile + 1), unit_.kv_head, dim_);
    } else if (slots_ > TILES_IN_CACHE) {
      prefetcher_.request(data(slot_of(s, tile + 1)), TILE * padded_dim_);
    }
  }

  void copy(const View& view, Range tokens, Real* to) const {
    for (Index first = tokens.begin; first < tokens.end; first += LANES) {
      const Range some = tokens.within({first, first + LANES});
      if (unit_.rows() < ROWS_TO_HIDE_A_FETCH) {
        const Range next = unit_.k_tokens.within({some.end, some.end + LANES});
        prefetcher_.fetch_now(view, next, unit_.kv_head, dim_);
      }
      if (form_ == BY_KEY) {
        const Rows rows = {to + (first - tokens.begin) * padded_dim_, padded_dim_};
        view.read_rows(some, unit_.kv_head, dim_, rows);
      } else {
        copy_transposed(view, some, to + (first - tokens.begin));
      }
    }
  }

  // At most a vector's worth of tokens.
  void copy_transposed(const View& view, Range tokens, Real* to) const {
    const Rows staging = {staging_.data(), padded_dim_};
    view.read_rows(tokens, unit_.kv_head, dim_, staging);
    fill(staging[tokens.size()], (LANES - tokens.size()) * staging.stride, 0);
    for (Index d = 0; d < staging.stride; d += LANES) {
      Vector square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(staging[i] + d);
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) store(to + (d + i) * TILE, square[i]);
    }
  }

  const Unit& unit_;
  const ViewJet& tensor_;
  Prefetcher& prefetcher_;
  const Index dim_, padded_dim_;
  const Form form_;
  const Index slots_;
  Buffer<Real> tiles_;
  Buffer<Contents> contents_;
  Buffer<Real> staging_;
  Index latest_[TERMS] = {};  // the tile last asked for
};
