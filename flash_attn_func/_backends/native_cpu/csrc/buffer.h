// Scratch memory that a thread owns for one call. Pages that are never touched cost nothing.
#pragma once

#include <new>

#include "jet.h"

template <class T>
class Buffer {
 public:
  explicit Buffer(Index count)
      : data_(count ? static_cast<T*>(::operator new(count * sizeof(T), ALIGNMENT)) : nullptr) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, ALIGNMENT); }

  T* data() const { return data_; }
  T& operator[](Index i) const { return data_[i]; }

 private:
  static constexpr std::align_val_t ALIGNMENT{CACHE_LINE};
  T* data_;
};

// Objects that cannot move, all made from the same arguments.
template <class T>
class Objects {
 public:
  template <class... Arguments>
  Objects(Index count, const Arguments&... arguments) : Objects(count) {
    for (; size_ < count; size_++) new (&memory_[size_]) T(arguments...);
  }
  ~Objects() {
    while (size_) memory_[--size_].~T();
  }

  Index size() const { return size_; }
  T& operator[](Index i) const { return memory_[i]; }

 private:
  // Once this has run, so does the destructor, even if making an object throws.
  explicit Objects(Index count) : memory_(count) {}

  Buffer<T> memory_;
  Index size_ = 0;
};

// A matrix of jets, whose shape may change from block to block.
class JetMatrix {
 public:
  JetMatrix(Index most_rows, Index most_columns)
      : memory_(TERMS * most_rows * padded(most_columns)) {
    reshape(most_rows, most_columns);
  }

  void reshape(Index rows, Index columns) {
    stride_ = padded(columns);
    term_stride_ = rows * stride_;
  }
  Index stride() const { return stride_; }
  Real* term(int s) const { return memory_.data() + s * term_stride_; }
  JetRow row(Index r) const { return {memory_.data() + r * stride_, term_stride_}; }

 private:
  // An odd number of cache lines spreads the rows of a wide matrix over all sets of the cache.
  static Index padded(Index columns) {
    constexpr Index LINE = CACHE_LINE / sizeof(Real);
    const Index lines = divide_up(columns, LINE);
    return (lines < 8 ? lines : lines | 1) * LINE;
  }

  Buffer<Real> memory_;
  Index stride_, term_stride_;
};
