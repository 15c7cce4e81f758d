// One thread's part of a unit's keys, with what it needs to multiply by them.
//
// Usually there is one part, of all keys. A call with too few rows for its threads has several,
// whose products run side by side. The softmax between those stays whole, on the calling thread.
#pragma once

#include "products.h"
#include "sizes.h"

// One term of the gradients of k and v.
struct KeyGradients {
  KeyGradients(int term, const Inputs<const Operand*>& wanted, const Inputs<View>& views,
               const Call& call, const Unit& unit, const Sizes& sizes, Lift& lift,
               Prefetcher& prefetcher)
      : k(term, unit, views.k, unit.dim, sizes.rows, wanted.k ? call.options.longest_k : 0,
          sizes.blocks, sizes.has_room_for_sums, lift, prefetcher),
        v(term, unit, views.v, unit.value_dim, sizes.rows, wanted.v ? call.options.longest_k : 0,
          sizes.blocks, sizes.has_room_for_sums, lift, prefetcher) {}

  KeySums k, v;
};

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
        first(0, call.first_gradients, unit.first_gradients, call, unit, sizes, *lift, prefetcher),
        last(LAST, call.gradients, unit.gradients, call, unit, sizes, *lift, prefetcher) {}

  template <class Visit>
  void for_each_term(Visit visit) {
    if constexpr (TERMS > 1) visit(first);
    visit(last);
  }

  static KeyTiles::Form form(const Sizes& sizes, KeyTiles::Form for_many_rows) {
    return sizes.has_few_rows ? KeyTiles::IN_PLACE : for_many_rows;
  }

  Range keys = {};  // cut only between tiles
  Prefetcher prefetcher;
  KeyTiles k_for_pairs, v_for_pairs;
  KeyTiles summed_tiles;  // V, which sums to out, or K, which sums to dQ
  RowSums row_sums;
  KeyGradients first, last;
};
