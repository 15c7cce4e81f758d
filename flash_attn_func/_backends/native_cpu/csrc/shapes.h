// The last guard before raw pointers. The public functions check their arguments with better
// messages, but an operator can be called without them.
#pragma once

#include <initializer_list>

#include "call.h"

class ShapeCheck {
 public:
  explicit ShapeCheck(const Call& call) : call_(call), axes_(call.schedule.batch_axes) {}

  bool passes() const {
    const Inputs<const Operand*>& x = call_.inputs[0];
    for (const Operand* operand : {x.q, x.k, x.v}) {
      if (!operand || !operand->data || operand->rank != axes_ + 3) return false;
    }
    const Index queries = x.q->size(axes_), heads = x.q->size(axes_ + 1),
                dim = x.q->size(axes_ + 2);
    const Index keys = x.k->size(axes_), kv_heads = x.k->size(axes_ + 1);
    const Index value_dim = x.v->size(axes_ + 2), sequences = call_.schedule.unit_sizes[axes_];
    bool ok = heads % kv_heads == 0 && floats(call_.whole_lse, {heads, queries});
    for (int s = 0; s < MOST_TERMS; s++) {
      const Inputs<const Operand*>& term = call_.inputs[s];
      ok = ok && floats(term.q, {queries, heads, dim}) &&
           holds_keys(term.k, {keys, kv_heads, dim}) &&
           holds_keys(term.v, {keys, kv_heads, value_dim}) &&
           floats(term.slopes, {sequences, heads}) && floats(term.mask, {heads, queries, keys}) &&
           (x.mask || !term.mask) && floats(call_.cotangents[s].out, {queries, heads, value_dim}) &&
           floats(call_.cotangents[s].lse, {heads, queries});
    }
    const Layout<const Operand*>& layout = call_.layout;
    const bool is_packed = layout.cu_seqlens_q;
    return ok && is_packed == bool(layout.cu_seqlens_k) &&
           bool(layout.q_segments) == bool(layout.kv_segments) &&
           (layout.seeds || call_.options.dropout_p == 0) && integers(layout.seeds, {}) &&
           integers(layout.q_segments, {queries}) && integers(layout.kv_segments, {keys}) &&
           integers(layout.q_offsets, {sequences}) && integers(layout.sequence_ids, {sequences}) &&
           integers(layout.cu_seqlens_q, {sequences + 1}) &&
           integers(layout.cu_seqlens_k, {sequences + 1}) && (!layout.block_table || pages_fit());
  }

 private:
  using Shape = std::initializer_list<Index>;

  bool pages_fit() const {
    const Layout<const Operand*>& layout = call_.layout;
    const Operand* table = layout.block_table;
    if (table->rank != axes_ + 2 || !layout.cu_seqlens_k) return false;
    const Index sequences = call_.schedule.unit_sizes[axes_], pages = table->size(axes_ + 1);
    return integers(table, {sequences, pages}) && call_.schedule.unit_sizes[axes_ - 1] == 1 &&
           call_.options.longest_k <= pages * call_.inputs[0].k->size(axes_) &&
           !call_.inputs[0].mask && !layout.kv_segments && !call_.gradients.k && !call_.gradients.v;
  }

  bool holds_keys(const Operand* x, Shape shape) const {
    if (!x || !call_.layout.block_table) return floats(x, shape);
    return x->dtype < Dtype::INT32 && broadcasts(*x, shape, axes_ - 1) &&
           x->size(axes_ - 1) == call_.inputs[0].k->size(axes_ - 1);
  }

  bool floats(const Operand* x, Shape shape) const {
    return !x || (x->dtype < Dtype::INT32 && broadcasts(*x, shape, axes_));
  }
  bool integers(const Operand* x, Shape shape) const {
    if (!x) return true;
    return (x->dtype == Dtype::INT32 || x->dtype == Dtype::INT64) && broadcasts(*x, shape, axes_);
  }

  bool broadcasts(const Operand& x, Shape shape, Index batch_axes) const {
    if (x.rank != axes_ + Index(shape.size())) return false;
    for (Index axis = 0; axis < batch_axes; axis++) {
      if (x.size(axis) == 0 || call_.schedule.unit_sizes[axis] % x.size(axis)) return false;
    }
    Index axis = axes_;
    for (const Index size : shape) {
      if (x.size(axis) != size && x.size(axis) != 1) return false;
      axis++;
    }
    return true;
  }

  const Call& call_;
  const Index axes_;
};
