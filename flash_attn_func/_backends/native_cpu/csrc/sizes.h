// How large a call's blocks are, and how much each thread keeps from one block to the next.
#pragma once

#include "block.h"
#include "scores.h"

struct Sizes {
  Index rows;              // the most in a block
  Index columns;           // likewise
  Index blocks;            // the most in a unit
  Index slots;             // tiles kept of each term of k and v
  Index kept_rows;         // of weights that later units share, or 0
  bool has_few_rows;       // too few for copies of the keys to pay
  bool has_room_for_sums;  // of dk and dv, in a backward pass

  Sizes(const Call& call, const Unit& unit)
      : pair_bytes_((1 + PULLBACK + ScoreStage::has_derivative(call)) * TERMS * REAL_BYTES) {
    const Options& options = call.options;
    const Schedule& schedule = call.schedule;
    const Index all_rows = options.longest_q * unit.group;
    Index reach = options.longest_k;  // the most keys from a block's first to its last
    if (options.window_left >= 0 && options.window_right >= 0) {
      const Index window = min(options.window_left, reach) + min(options.window_right, reach);
      reach = min(reach, window + MOST_ROWS);
    }
    columns = round_up(reach, LANES) + LANES;

    rows = clamp(PAIR_BYTES / (columns * pair_bytes_), FEWEST_ROWS, MOST_ROWS);
    // A block computes a whole rectangle, of which a window's edge hides a triangle.
    if (options.window_left >= 0 || options.window_right >= 0) {
      rows = min(rows, max(FEWEST_ROWS, reach / 12 * unit.group));
    }
    blocks = round_up(divide_up(all_rows, rows), schedule.row_parts);
    rows = divide_up(all_rows, blocks);
    if (rows > FEWEST_ROWS) rows = min(round_up(rows, ROW_MULTIPLE), all_rows);

    slots = reach / TILE + 2;
    const Index dims = (PULLBACK ? 2 : 1) * unit.dim + unit.value_dim;
    const bool is_reused = blocks > schedule.row_parts || unit.shares_keys();
    if (!is_reused || slots * TILE * dims * TERMS * REAL_BYTES > TILE_BYTES) slots = 1;
    has_few_rows = !COUPLES && !is_reused && rows <= FEW_ROWS;
    has_room_for_sums = slots > 1 && options.longest_k * dims * REAL_BYTES <= TILE_BYTES;

    const bool keeps = schedule.shares_weights && all_rows <= KEPT_BYTES / (columns * REAL_BYTES);
    kept_rows = keeps ? all_rows : 0;
  }

  // So many rows of a block stay in the first-level cache through the pointwise steps.
  Index rows_in_cache(Index live_columns) const {
    return 1 + divide(FIRST_LEVEL_BYTES, (live_columns + 1) * pair_bytes_).quotient;
  }

 private:
  static constexpr Index ROW_MULTIPLE = 6, FEW_ROWS = 4, FEWEST_ROWS = 24, MOST_ROWS = 66;
  static constexpr Index FIRST_LEVEL_BYTES = 16 << 10;
  // What a thread may spend on a block's pairs, on kept weights, and on tiles. Copying the tiles
  // for each block costs 5 to 10%. A backward pass is where a training step's memory peaks.
  static constexpr Index PAIR_BYTES = 4 << 20, KEPT_BYTES = 4 << 20;
  static constexpr Index TILE_BYTES = PULLBACK && TERMS == 1 ? 2 << 20 : 8 << 20;

  Index pair_bytes_;
};
