// Memory that will be needed soon. The matrix product fetches a little of it every few steps, so
// the wait for it hides behind arithmetic. The processor cannot foresee it by itself, since the
// rows of one head lie far apart.
#pragma once

#include "view.h"

class Prefetcher {
 public:
  // Some tokens of one head. The latest request is served first.
  void request(const View& view, Range tokens, Index head, Index dim) {
    if (!view || view.stride[2] != 1 || tokens.empty()) return;
    request_rows(view.address(tokens.begin, head), tokens.size(), view.stride[0] * view.item_size,
                 dim * view.item_size);
  }

  void request(const Real* first, Index count) {
    request_rows(first, divide_up(count * REAL_BYTES, PIECE), PIECE, PIECE);
  }

  void request(Rows matrix, Index rows, Index columns) {
    request_rows(matrix.data, rows, matrix.stride * REAL_BYTES, columns * REAL_BYTES);
  }

  void fetch_all() {
    while (pending) fetch(--pending);
  }

  ALWAYS_INLINE void fetch(Index piece) const {
    __builtin_prefetch(pieces_[piece], 0, SECOND_LEVEL);
    __builtin_prefetch(pieces_[piece] + CACHE_LINE, 0, SECOND_LEVEL);
  }

  Index pending = 0;  // the pieces below this one are yet to be fetched

 private:
  static constexpr Index PIECE = 2 * CACHE_LINE, CAPACITY = 4096;
  static constexpr int SECOND_LEVEL = 2;

  NEVER_INLINE void request_rows(const void* first, Index rows, Index row_stride, Index row_bytes) {
    const Index count = rows * divide_up(row_bytes, PIECE);
    if (count > CAPACITY) return;
    if (pending + count > CAPACITY) pending = 0;  // so far behind that they would come too late
    const char** piece = pieces_ + pending;
    for (Index byte = 0; byte < row_bytes; byte += PIECE) {
      const char* start = static_cast<const char*>(first) + byte;
      for (Index row = 0; row < rows; row++) *piece++ = start + row * row_stride;
    }
    pending += count;
  }

  const char* pieces_[CAPACITY];
};
