// One batch row of a tensor with any dtype and strides, and copies to and from scratch memory.
#pragma once

#include "dtypes.h"

constexpr Dtype REAL_DTYPE = IS_DOUBLE ? Dtype::FLOAT64 : Dtype::FLOAT32;

template <class Codec>
NEVER_INLINE void read_as(const char* source, Index stride, Index count, Real* to, Real factor) {
  const auto* from = reinterpret_cast<const typename Codec::Stored*>(source);
  Index i = 0;
  for (; stride == 1 && i + LANES <= count; i += LANES) {
    store(to + i, Codec::decode(load(from + i)) * factor);
  }
  for (; i < count; i += LANES) {
    typename Codec::Stored lanes[LANES] = {};
    for (Index j = i; j < min(count, i + LANES); j++) lanes[j - i] = from[j * stride];
    store(to + i, Codec::decode(load(lanes)) * factor);
  }
}

template <class Codec>
NEVER_INLINE void write_as(char* target, Index count, const Real* from, Real factor) {
  auto* to = reinterpret_cast<typename Codec::Stored*>(target);
  Index i = 0;
  for (; i + LANES <= count; i += LANES) store(to + i, Codec::encode(load(from + i) * factor));
  if (i < count) {
    const auto lanes = Codec::encode(load(from + i) * factor);
    __builtin_memcpy(to + i, &lanes, (count - i) * sizeof *to);
  }
}

template <class T>
inline void add_to(T* sums, Index count, const Real* from, Real factor) {
  constexpr int STEP = VECTOR_BYTES / sizeof(T);  // a wider vector would go through memory
  using Terms = typename VectorType<Real, STEP>::Unaligned;
  using Sums = typename VectorType<T, STEP>::Unaligned;
  Index i = 0;
  for (; i + STEP <= count; i += STEP) {
    const Terms terms = *reinterpret_cast<const Terms*>(from + i);
    *reinterpret_cast<Sums*>(sums + i) += __builtin_convertvector(terms, Sums) * T{factor};
  }
  for (; i < count; i++) sums[i] += T{from[i]} * factor;
}

inline void copy_rows(Rows from, Rows to, Index rows, Index columns, Real factor) {
  for (Index row = 0; row < rows; row++) {
    for (Index i = 0; i < columns; i += LANES) store(to[row] + i, load(from[row] + i) * factor);
  }
}

struct View {
  char* data = nullptr;
  Dtype dtype = REAL_DTYPE;
  Index item_size = 0;
  Index stride[3] = {};    // of the axes after the batch; 0 where the size is 1
  Index batch_stride = 0;  // along the batch axis that a thread's units follow one another on
  Index block_stride = 0;  // of paged keys, whose tokens count from the start of a block
  bool is_summed = false;

  explicit operator bool() const { return data != nullptr; }

  char* address(Index i, Index j = 0, Index k = 0) const {
    return data + (i * stride[0] + j * stride[1] + k * stride[2]) * item_size;
  }
  Index integer(Index i = 0, Index j = 0) const {
    const char* at = address(i, j);
    if (dtype == Dtype::INT32) return *reinterpret_cast<const int32_t*>(at);
    return *reinterpret_cast<const int64_t*>(at);
  }
  Real number(Index i, Index j) const {
    if (!data) return 0;
    if (dtype == REAL_DTYPE) return *reinterpret_cast<const Real*>(address(i, j));
    Real lanes[LANES];
    read(address(i, j), 1, lanes);
    return lanes[0];
  }

  // Copies `count` elements along the last axis. The last vector is padded as if with zeros.
  NEVER_INLINE void read(const char* from, Index count, Real* to, Real factor = 1) const {
    switch (dtype) {
      case Dtype::BOOL:
        return read_as<BoolAsBias>(from, stride[2], count, to, factor);
      case Dtype::FLOAT16:
        return read_as<Half<Float16>>(from, stride[2], count, to, factor);
      case Dtype::BFLOAT16:
        return read_as<Half<Bfloat16>>(from, stride[2], count, to, factor);
      case Dtype::FLOAT32:
        return read_as<Plain<float>>(from, stride[2], count, to, factor);
      default:
        return read_as<Plain<double>>(from, stride[2], count, to, factor);
    }
  }

  // For results, whose last axis is contiguous. A summed one has the accumulation type,
  // or is in double if the sum is long.
  NEVER_INLINE void write(char* to, Index count, const Real* from, Real factor = 1) const {
    if (is_summed && dtype == Dtype::FLOAT64) {
      return add_to(reinterpret_cast<double*>(to), count, from, factor);
    }
    if (is_summed) return add_to(reinterpret_cast<Real*>(to), count, from, factor);
    if (dtype == Dtype::FLOAT16) return write_as<Half<Float16>>(to, count, from, factor);
    if (dtype == Dtype::BFLOAT16) return write_as<Half<Bfloat16>>(to, count, from, factor);
    write_as<Plain<Real>>(to, count, from, factor);
  }

  // These two copy some tokens of one head, of a tensor whose axes are (token, head, dim).
  NEVER_INLINE void read_rows(Range tokens, Index head, Index dim, Rows to, Real factor = 1) const {
    if (is_whole_vectors(dim)) return copy_rows(rows(tokens, head), to, tokens.size(), dim, factor);
    for (Index i = 0; i < tokens.size(); i++) {
      read(address(tokens.begin + i, head), dim, to[i], factor);
    }
  }

  NEVER_INLINE void write_rows(Range tokens, Index head, Index dim, Rows from,
                               Real factor = 1) const {
    if (is_whole_vectors(dim) && !is_summed) {
      return copy_rows(from, rows(tokens, head), tokens.size(), dim, factor);
    }
    for (Index i = 0; i < tokens.size(); i++) {
      write(address(tokens.begin + i, head), dim, from[i], factor);
    }
  }

  bool is_whole_vectors(Index count) const {
    return dtype == REAL_DTYPE && stride[2] == 1 && count % LANES == 0;
  }

  // Only for whole vectors.
  Rows rows(Range tokens, Index head) const {
    return {reinterpret_cast<Real*>(address(tokens.begin, head)), stride[0]};
  }
};
