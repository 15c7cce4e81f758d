// Memory that will be needed soon. The matrix product fetches a little of it every few steps, so
// the wait for it hides behind arithmetic. The processor cannot foresee it by itself, since the
// rows of one head lie far apart.
#pragma once

#include "view.h"

// Pieces of memory, a fixed distance apart.
struct Strip {
  static constexpr Index PIECE = 2 * CACHE_LINE;

  const char* next;
  Index stride, pieces;

  ALWAYS_INLINE void fetch_one() {
    constexpr int SECOND_LEVEL = 2;
    __builtin_prefetch(next, 0, SECOND_LEVEL);
    __builtin_prefetch(next + CACHE_LINE, 0, SECOND_LEVEL);
    next += stride;
  }
};

class Prefetcher {
 public:
  // Some tokens of one head. The latest request is served first.
  void request(const View& view, Range tokens, Index head, Index dim) {
    if (!view || view.stride[2] != 1 || tokens.empty()) return;
    request_rows(view.address(tokens.begin, head), tokens.size(), view.stride[0] * view.item_size,
                 dim * view.item_size);
  }

  void request(const Real* first, Index count) {
    request_rows(first, divide_up(count * REAL_BYTES, Strip::PIECE), Strip::PIECE, Strip::PIECE);
  }

  void request(Rows matrix, Index rows, Index columns) {
    request_rows(matrix.data, rows, matrix.stride * REAL_BYTES, columns * REAL_BYTES);
  }

  void forget() { pending_ = 0; }

  void fetch_all() {
    while (pending_) {
      for (Strip strip = strips_[--pending_]; strip.pieces--;) strip.fetch_one();
    }
  }

  bool has_pending() const { return pending_ != 0; }

  // Some of what is pending, for the caller to fetch.
  ALWAYS_INLINE Strip take(Index most_pieces) {
    Strip& rest = strips_[pending_ - 1];
    const Strip taken = {rest.next, rest.stride, min(most_pieces, rest.pieces)};
    rest.next += taken.pieces * rest.stride;
    rest.pieces -= taken.pieces;
    pending_ -= rest.pieces == 0;
    return taken;
  }

 private:
  static constexpr Index CAPACITY = 256;

  NEVER_INLINE void request_rows(const void* first, Index rows, Index row_stride, Index row_bytes) {
    for (Index byte = 0; rows > 0 && byte < row_bytes; byte += Strip::PIECE) {
      if (pending_ == CAPACITY) forget();  // so far behind that they would come too late
      strips_[pending_++] = {static_cast<const char*>(first) + byte, row_stride, rows};
    }
  }

  Index pending_ = 0;
  Strip strips_[CAPACITY];
};
