// One thread's part of a unit's keys, with what it needs to multiply by them.
//
// Usually there is one part, of all keys. A call with too few rows for its threads has several,
// whose products run side by side. The softmax between those stays whole, on the calling thread.
#pragma once

#include "products.h"
#include "sizes.h"

struct KeyPart {
  KeyPart(const Call& call, const Unit& unit, const Sizes& sizes, bool needs_d_scores, Lift* lift)
      : k_for_pairs(unit, unit.inputs.k, unit.dim, form(sizes, KeyTiles::TRANSPOSED), sizes.slots,
                    prefetcher),
        v_for_pairs(unit, unit.inputs.v, unit.value_dim, form(sizes, KeyTiles::TRANSPOSED),
                    needs_d_scores ? sizes.slots : 0, prefetcher),
        summed_tiles(unit, PULLBACK ? unit.inputs.k : unit.inputs.v,
                     PULLBACK ? unit.dim : unit.value_dim, form(sizes, KeyTiles::BY_KEY),
                     sizes.slots, prefetcher),
        row_sums(sizes.rows, summed_tiles.dim(), *lift, prefetcher),
        dk(unit, unit.gradients.k, unit.dim, call.gradients.k ? call.options.longest_k : 0,
           sizes.blocks, sizes.has_room_for_sums, *lift, prefetcher),
        dv(unit, unit.gradients.v, unit.value_dim, call.gradients.v ? call.options.longest_k : 0,
           sizes.blocks, sizes.has_room_for_sums, *lift, prefetcher) {}

  static KeyTiles::Form form(const Sizes& sizes, KeyTiles::Form for_many_rows) {
    return sizes.has_few_rows ? KeyTiles::IN_PLACE : for_many_rows;
  }

  Range keys = {};  // cut only between tiles
  Prefetcher prefetcher;
  KeyTiles k_for_pairs, v_for_pairs;
  KeyTiles summed_tiles;  // V, which sums to out, or K, which sums to dQ
  RowSums row_sums;
  KeySums dk, dv;
};
