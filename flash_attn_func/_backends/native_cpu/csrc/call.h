// One pass of attention, as message.h reads it from what binding.py writes.
#pragma once

#include <cstdint>

using Index = int64_t;

// Only a captured tensor may have a narrow integer, and its program is compiled for that type.
enum class Dtype : int64_t { BOOL, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, NARROW };

// A tensor. Its strides count elements.
struct Operand {
  char* data;
  Dtype dtype;
  Index item_size;
  Index rank;
  const Index *sizes, *strides;
  bool is_summed;     // a gradient that starts as zeros, and that several tasks add to
  Index copy_stride;  // between the copies of such a gradient, one for each part of the work

  Index size(Index axis) const { return sizes[axis]; }
  Index stride(Index axis) const { return strides[axis]; }
};

// Shapes are those of _problem/operands.py. A null operand is absent or zero.
template <class T>
struct Inputs {
  T q, k, v, mask, slopes;
};

template <class T>
struct Outputs {
  T out, lse;
};

template <class T>
struct Layout {
  T q_segments, kv_segments, q_offsets, cu_seqlens_q, cu_seqlens_k, seeds, block_table,
      sequence_ids;
};

struct Options {
  Index longest_q, longest_k;
  Index has_q_offset, q_offset;
  Index window_left, window_right;  // negative is unbounded
  Index dropout_threshold;
  double scale, softcap, dropout_p;
};

// A unit of work is one kv head of one sequence. schedule.py explains the rest.
struct Schedule {
  const Index* unit_sizes;      // the batch axes, then sequences and kv heads
  const Index* unit_is_summed;  // for each of those axes, whether some gradient is a sum over it
  Index batch_axes;
  Index inner_axis;      // tasks follow one another along it: kv heads, or one that k is shared by
  Index shares_weights;  // whether the units along that axis have the same weights
  Index unit_parts, row_parts, key_parts;
  Index threads;
};

// Two ways into torch's thread pool. One suffices.
struct ThreadPool {
  int32_t (*torch_parallel_for)(Index begin, Index end, Index grain,
                                void (*work)(Index, Index, void*), void* context);
  void (*gomp_parallel)(void (*work)(void*), void* context, unsigned threads, unsigned flags);
};

constexpr int MOST_TERMS = 4, MOST_CAPTURED = 32;

struct Call;
class Unit;
class Block;
class Program;
using MakeProgram = Program*(const Call&, const Unit&, const Block&, Index most_rows,
                             Index most_columns);

// score_mod and mask_mod. binding.py has checked that the tensors and numbers fit the program.
struct ProgramCall {
  MakeProgram* make;  // in the program's own library
  const Operand* captured[MOST_TERMS][MOST_CAPTURED];
  const Operand* gradients[MOST_CAPTURED];
  const double* floats;
  const Index* integers;
};

struct Call {
  Inputs<const Operand*> inputs[MOST_TERMS];
  Outputs<const Operand*> cotangents[MOST_TERMS];
  Layout<const Operand*> layout;
  const Operand* whole_lse;  // as _problem/problem.py explains it
  Outputs<const Operand*> outputs;
  Inputs<const Operand*> gradients;
  // Term 0 of the results, if it is wanted beside the last. Only q, k and v have such a gradient.
  Outputs<const Operand*> first_outputs;
  Inputs<const Operand*> first_gradients;
  Options options;
  Schedule schedule;
  ThreadPool pool;
  const ProgramCall* program;  // or null
};

enum class Status : int32_t {
  DONE,
  OUT_OF_MEMORY,
  BAD_OPERANDS,
  POOL_FAILED,
  PROGRAM_FAULT,
  NEEDS_FLOATS
};

extern "C" __attribute__((visibility("default"))) Status attend(const Index* description,
                                                                const Index* values);
