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
    bool ok = heads % kv_heads == 0;
    for (int s = 0; s < MOST_TERMS; s++) {
      const Inputs<const Operand*>& term = call_.inputs[s];
      ok = ok && floats(term.q, {queries, heads, dim}) && floats(term.k, {keys, kv_heads, dim}) &&
           floats(term.v, {keys, kv_heads, value_dim}) && floats(term.slopes, {sequences, heads}) &&
           floats(term.mask, {heads, queries, keys}) && (x.mask || !term.mask) &&
           floats(call_.cotangents[s].out, {queries, heads, value_dim}) &&
           floats(call_.cotangents[s].lse, {heads, queries});
    }
    const Layout<const Operand*>& layout = call_.layout;
    const bool is_packed = layout.cu_seqlens_q;
    return ok && is_packed == bool(layout.cu_seqlens_k) &&
           bool(layout.q_segments) == bool(layout.kv_segments) &&
           (layout.seeds || call_.options.dropout_p == 0) && integers(layout.seeds, {}) &&
           integers(layout.q_segments, {queries}) && integers(layout.kv_segments, {keys}) &&
           integers(layout.q_offsets, {sequences}) &&
           integers(layout.cu_seqlens_q, {sequences + 1}) &&
           integers(layout.cu_seqlens_k, {sequences + 1});
  }

 private:
  using Shape = std::initializer_list<Index>;

  bool floats(const Operand* x, Shape shape) const {
    return !x || (x->dtype < Dtype::INT32 && broadcasts(*x, shape));
  }
  bool integers(const Operand* x, Shape shape) const {
    return !x || (x->dtype >= Dtype::INT32 && broadcasts(*x, shape));
  }

  bool broadcasts(const Operand& x, Shape shape) const {
    if (x.rank != axes_ + Index(shape.size())) return false;
    Index axis = 0;
    for (; axis < axes_; axis++) {
      if (x.size(axis) == 0 || call_.schedule.unit_sizes[axis] % x.size(axis)) return false;
    }
    for (const Index size : shape) {
      if (x.size(axis) != size && x.size(axis) != 1) return false;
      axis++;
    }
    return true;
  }

  const Call& call_;
  const Index axes_;
};
