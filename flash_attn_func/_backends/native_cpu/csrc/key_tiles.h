// Tiles of k or v in the form that products read: contiguous, padded, and of the accumulation
// type. A tile is copied when a block first needs it, and kept for later blocks if there is room.
// For a few rows, as in decoding, a copy would cost more than the products, so it is avoided.
//
// With couples, a transposed tile couples the halves of each key. In any other, each group of two
// vectors' worth of keys couples its first half with its second.
#pragma once

#include "block.h"
#include "couples.h"
#include "prefetcher.h"

constexpr Index KEY_GROUP = 2 * LANES;

class KeyTiles {
 public:
  // [key][dim]; the same, but left in the tensor if it is stored so; or [dim][key].
  enum Form { BY_KEY, IN_PLACE, TRANSPOSED };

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
        staging_(slots && (COUPLES || form == TRANSPOSED) ? (COUPLES ? 3 : 1) * LANES * padded_dim_
                                                          : 0) {
    for (Index slot = 0; slot < TERMS * slots; slot++) contents_[slot] = {};
  }

  Index dim() const { return dim_; }
  bool is_transposed() const { return form_ == TRANSPOSED; }
  Support support() const { return support_of(tensor_); }

  // Term s, from `key` to the end of its tile. Coupled keys must begin with a group.
  NEVER_INLINE RowsOf<const Real> from(int s, Index key) {
    if (form_ == IN_PLACE && is_stored_as_tiles(tensor_[s])) return in_place(s, key);
    const Index tile = key / TILE, slot = slot_of(s, tile);
    const Contents wanted = contents_of(s, tile);
    const bool is_new = !(contents_[slot] == wanted);
    if (is_new) {
      contents_[slot] = wanted;
      copy(tensor_[s], keys_of(tile), data(slot));
    }
    if (is_new || tile != latest_[s]) prefetch_after(s, tile, is_new);
    latest_[s] = tile;
    if (is_transposed()) return {data(slot) + key % TILE, TILE};
    return {data(slot) + key % TILE / (COUPLES ? 2 : 1) * padded_dim_, padded_dim_};
  }

 private:
  // With fewer, as in decoding, the products end before they have prefetched the next tile.
  static constexpr Index ROWS_TO_HIDE_A_FETCH = 16;

  struct Contents {
    const char* source;  // of the first key
    const char* pages;   // sequences may share a tile's first page and differ in the others
    Index first, keys;
    bool operator==(const Contents& other) const {
      return source == other.source && pages == other.pages && first == other.first &&
             keys == other.keys;
    }
  };

  Range within_sequence(Range keys) const { return keys.within({0, unit_.k_tokens.size()}); }
  Range keys_of(Index tile) const { return within_sequence({tile * TILE, (tile + 1) * TILE}); }
  Contents contents_of(int s, Index tile) const {
    const Range keys = keys_of(tile);
    const auto [view, tokens] = unit_.find_keys(tensor_[s], keys);
    const char* pages =
        unit_.is_paged() ? unit_.layout.block_table.address(unit_.sequence) : nullptr;
    return {view.address(tokens.begin, unit_.kv_head), pages, keys.begin, keys.size()};
  }
  Index slot_of(int s, Index tile) const { return s * slots_ + divide(tile, slots_).remainder; }
  Real* data(Index slot) const { return tiles_.data() + slot * TILE * padded_dim_; }

  bool is_stored_as_tiles(const View& view) const {
    return view.is_whole_vectors(dim_) && unit_.page_size() % TILE == 0;
  }

  RowsOf<const Real> in_place(int s, Index key) {
    const Index tile = key / TILE;
    prefetcher_.forget();
    if (keys_of(tile + 1).empty()) {
      request(unit_.in_next_unit(tensor_[s], 1), keys_of(0));
    } else {
      request(tensor_[s], keys_of(tile + 1));
    }
    const auto [view, tokens] = unit_.find_keys(tensor_[s], {key, key + 1});
    const Rows rows = view.rows(tokens, unit_.kv_head);
    prefetcher_.fetch_all();
    return {rows.data, rows.stride};
  }

  // The next tile is most likely wanted next, and after the last one the next unit's first.
  void prefetch_after(int s, Index tile, bool is_new) const {
    if (keys_of(tile + 1).empty()) {
      if (!is_new) return;
      request(unit_.in_next_unit(tensor_[s], 1), keys_of(0));
    } else if (!(contents_[slot_of(s, tile + 1)] == contents_of(s, tile + 1))) {
      request(tensor_[s], keys_of(tile + 1));
    } else if (slots_ > TILES_IN_CACHE) {
      prefetcher_.request(data(slot_of(s, tile + 1)), TILE * padded_dim_);
    }
  }

  NEVER_INLINE void request(const View& view, Range keys) const {
    if (!view) return;
    unit_.for_each_stretch(view, keys, [&](const Unit::Stretch& stretch, Index) {
      prefetcher_.request(stretch.view, stretch.tokens, unit_.kv_head, dim_);
    });
  }

  NEVER_INLINE void read(const View& view, Range keys, Real* to) const {
    unit_.for_each_stretch(view, keys, [&](const Unit::Stretch& stretch, Index before) {
      const Rows rows = {to + before * padded_dim_, padded_dim_};
      stretch.view.read_rows(stretch.tokens, unit_.kv_head, dim_, rows);
    });
  }

  void copy(const View& view, Range keys, Real* to) const {
    if (COUPLES && !is_transposed()) return copy_coupled(view, keys, to);
    for (Index first = keys.begin; first < keys.end; first += LANES) {
      const Range some = keys.within({first, first + LANES});
      if (unit_.rows() < ROWS_TO_HIDE_A_FETCH) {
        prefetcher_.forget();
        request(view, within_sequence({some.end, some.end + LANES}));
        prefetcher_.fetch_all();
      }
      if (!is_transposed()) {
        read(view, some, to + (first - keys.begin) * padded_dim_);
      } else {
        copy_transposed(view, some, to + (first - keys.begin));
      }
    }
  }

  void copy_coupled(const View& view, Range keys, Real* to) const {
    const Index half = LANES * padded_dim_;
    for (Index first = keys.begin; first < keys.end; first += KEY_GROUP, to += half) {
      const Rows group = staged(view, keys.within({first, first + KEY_GROUP}), KEY_GROUP);
      couple_rows(group.data, group.data + half, half, to);
    }
  }

  // So many rows of scratch memory, with zeros after the keys.
  Rows staged(const View& view, Range keys, Index rows) const {
    const Rows staging = {staging_.data(), padded_dim_};
    read(view, keys, staging.data);
    fill(staging[keys.size()], (rows - keys.size()) * staging.stride + COUPLES * LANES, 0);
    return staging;
  }

  // At most a vector's worth of keys.
  void copy_transposed(const View& view, Range keys, Real* to) const {
    const Rows staging = staged(view, keys, LANES);
    // A key's couples overwrite only what has been read.
    for (int i = 0; COUPLES && i < LANES; i++) couple_halves(staging[i], dim_, staging[i]);
    for (Index d = 0; d < depth_of(dim_); d += LANES) {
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
