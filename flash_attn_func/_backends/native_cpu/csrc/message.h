// Reads a call from two runs of 64-bit words, in the order in which binding.py writes them. The
// description follows from shapes and options alone. The values are addresses and a program's
// floats.
#pragma once

#include <initializer_list>

#include "call.h"
#include "variant.h"

class Cursor {
 public:
  explicit Cursor(const Index* first) : next_(first) {}

  template <class T = Index>
  T take() {
    T value;
    __builtin_memcpy(&value, take_many(sizeof value / sizeof(Index)), sizeof value);
    return value;
  }

  const Index* take_many(Index count) { return (next_ += count) - count; }

 private:
  const Index* next_;
};

class Message {
 public:
  Message(Cursor description, Cursor values) {
    call_.options = description.take<Options>();
    call_.pool = description.take<ThreadPool>();
    read_schedule(description);
    const Index tensors = read_operands(description);
    program_.integers = description.take_many(0);

    for (Index i = 0; i < tensors; i++) operands_[i].data = values.take<char*>();
    program_.make = values.take<MakeProgram*>();
    program_.floats = reinterpret_cast<const double*>(values.take_many(0));
    if (program_.make) call_.program = &program_;
  }
  Message(const Message&) = delete;
  Message& operator=(const Message&) = delete;

  const Call& call() const { return call_; }

 private:
  static constexpr Index MOST_FIELDS = (TERMS + 1) * (MOST_CAPTURED + 7) + 16;

  void read_schedule(Cursor& words) {
    Schedule& x = call_.schedule;
    for (Index* field : {&x.batch_axes, &x.inner_axis, &x.shares_weights, &x.unit_parts,
                         &x.row_parts, &x.key_parts, &x.threads}) {
      *field = words.take();
    }
    x.unit_sizes = words.take_many(x.batch_axes + 2);
    x.unit_is_summed = words.take_many(x.batch_axes + 2);
  }

  // Returns how many are present.
  Index read_operands(Cursor& words) {
    Index count = 0;
    for_each_field(words.take(), [&](const Operand*& field) {
      if (!words.take()) return;
      Operand& x = operands_[count++];
      x.dtype = words.take<Dtype>();
      x.item_size = words.take();
      x.is_summed = words.take();
      x.copy_stride = words.take();
      x.rank = words.take();
      x.sizes = words.take_many(x.rank);
      x.strides = words.take_many(x.rank);
      field = &x;
    });
    return count;
  }

  template <class Visit>
  void for_each_field(Index captured, Visit visit) {
    for (int s = 0; s < TERMS; s++) for_each_in(call_.inputs[s], visit);
    for (int s = 0; PULLBACK && s < TERMS; s++) for_each_in(call_.cotangents[s], visit);
    for_each_in(call_.layout, visit);
    if (PULLBACK) visit(call_.whole_lse);
    for (int s = 0; s < TERMS; s++) {
      for (Index i = 0; i < captured; i++) visit(program_.captured[s][i]);
    }
    if (PULLBACK) {
      for_each_in(call_.first_gradients, visit);
      for_each_in(call_.gradients, visit);
      for (Index i = 0; i < captured; i++) visit(program_.gradients[i]);
    } else {
      for_each_in(call_.first_outputs, visit);
      for_each_in(call_.outputs, visit);
    }
  }

  template <class T, class Visit>
  static void for_each_in(Inputs<T>& x, Visit visit) {
    for (T* field : {&x.q, &x.k, &x.v, &x.mask, &x.slopes}) visit(*field);
  }

  template <class T, class Visit>
  static void for_each_in(Outputs<T>& x, Visit visit) {
    for (T* field : {&x.out, &x.lse}) visit(*field);
  }

  template <class T, class Visit>
  static void for_each_in(Layout<T>& x, Visit visit) {
    for (T* field : {&x.q_segments, &x.kv_segments, &x.q_offsets, &x.cu_seqlens_q, &x.cu_seqlens_k,
                     &x.seeds, &x.block_table, &x.sequence_ids}) {
      visit(*field);
    }
  }

  Call call_ = {};
  ProgramCall program_ = {};
  Operand operands_[MOST_FIELDS];
};
