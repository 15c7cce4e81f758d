// A unit of work: one kv head of one sequence, with the query heads that share it.
#pragma once

#include "jet.h"
#include "view.h"

using ViewJet = Jet<View>;

inline Support support_of(const ViewJet& x) {
  Support support;
  for (int s = 0; s < TERMS; s++) support.bits |= unsigned{bool(x[s])} << s;
  return support;
}

// A row of the score matrix. Queries and keys count from the start of their sequence.
struct Row {
  Index query, head;
};

class Unit {
 public:
  explicit Unit(const Call& call) : call_(call) {
    const Index axes = call.schedule.batch_axes;
    const Inputs<const Operand*>& x = call.inputs[0];
    group = x.q->size(axes + 1) / x.k->size(axes + 1);
    dim = x.q->size(axes + 2);
    value_dim = x.v->size(axes + 2);
    if (call.layout.block_table) blocks_ = x.k->size(axes - 1), page_size_ = x.k->size(axes);
  }

  // `place` has an index for each batch axis, then the sequence and the kv head.
  void move_to(const Index* place, Index part) {
    place_ = place;
    part_ = part;
    sequence = place[call_.schedule.batch_axes];
    kv_head = place[call_.schedule.batch_axes + 1];
    for (int s = 0; s < TERMS; s++) {
      const Inputs<const Operand*>& x = call_.inputs[s];
      point(inputs.q[s], x.q);
      point(inputs.k[s], x.k, is_paged());
      point(inputs.v[s], x.v, is_paged());
      point(inputs.mask[s], x.mask);
      point(inputs.slopes[s], x.slopes);
      point(cotangents.out[s], call_.cotangents[s].out);
      point(cotangents.lse[s], call_.cotangents[s].lse);
    }
    point(whole_lse, call_.whole_lse);
    point(outputs.out, call_.outputs.out);
    point(outputs.lse, call_.outputs.lse);
    point(gradients.q, call_.gradients.q);
    point(gradients.k, call_.gradients.k);
    point(gradients.v, call_.gradients.v);
    point(gradients.mask, call_.gradients.mask);
    point(gradients.slopes, call_.gradients.slopes);
    if constexpr (TERMS > 1) {
      point(first_outputs.out, call_.first_outputs.out);
      point(first_outputs.lse, call_.first_outputs.lse);
      point(first_gradients.q, call_.first_gradients.q);
      point(first_gradients.k, call_.first_gradients.k);
      point(first_gradients.v, call_.first_gradients.v);
    }
    point(layout.q_segments, call_.layout.q_segments);
    point(layout.kv_segments, call_.layout.kv_segments);
    point(layout.q_offsets, call_.layout.q_offsets);
    point(layout.cu_seqlens_q, call_.layout.cu_seqlens_q);
    point(layout.cu_seqlens_k, call_.layout.cu_seqlens_k);
    point(layout.seeds, call_.layout.seeds);
    point(layout.block_table, call_.layout.block_table);
    point(layout.sequence_ids, call_.layout.sequence_ids);
    find_sequence();
  }

  // Where the unit's batch row starts. A pool has its blocks in place of the last batch axis.
  char* start_of(const Operand& operand, bool is_pool = false) const {
    Index start = part_ * operand.copy_stride;
    for (Index axis = 0; axis < call_.schedule.batch_axes - is_pool; axis++) {
      const Index size = operand.size(axis), full = call_.schedule.unit_sizes[axis];
      if (size == 1) continue;
      start += (size == full ? place_[axis] : place_[axis] / (full / size)) * operand.stride(axis);
    }
    return operand.data + start * operand.item_size;
  }

  // Rows are ordered by query, then by head, so a block of them spans few queries.
  Index rows() const { return q_tokens.size() * group; }
  Index token(Row row) const { return q_tokens.begin + row.query; }

  Index page_size() const { return page_size_; }  // 0 without pages
  bool is_paged() const { return page_size_ != 0; }

  // Whether the units that a thread takes in turn have the same keys.
  bool shares_keys() const { return call_.schedule.inner_axis < call_.schedule.batch_axes; }

  // Where a tensor with so many heads for each kv head is likely to be in the thread's next unit.
  // Absent if it does not move, or if that is hard to tell.
  View in_next_unit(View view, Index heads) const {
    Index step = 0;
    if (!shares_keys() && has_next_along(call_.schedule.inner_axis)) {
      step = heads * view.stride[1];
    } else if (has_next_along(fastest_batch_axis())) {
      step = view.batch_stride - (shares_keys() ? 0 : kv_head * heads * view.stride[1]);
    }
    if (!view || step == 0) return {};
    view.data += step * view.item_size;
    return view;
  }

  // Consecutive tokens of k or v.
  struct Stretch {
    View view;
    Range tokens;
  };

  // Where some of the sequence's keys are in k or v: the first, and those on the same page.
  ALWAYS_INLINE Stretch find_keys(View view, Range keys) const {
    if (!is_paged()) return {view, keys.shifted(k_tokens.begin)};
    const auto [page, slot] = divide(keys.begin, page_size_);
    const Index block = clamp<Index>(layout.block_table.integer(sequence, page), 0, blocks_ - 1);
    view.data += block * view.block_stride * view.item_size;
    return {view, {slot, min(slot + keys.size(), page_size_)}};
  }

  // Calls visit(a stretch, how many of the keys come before it).
  template <class Visit>
  ALWAYS_INLINE void for_each_stretch(const View& view, Range keys, Visit visit) const {
    for (Index done = 0; done < keys.size();) {
      const Stretch stretch = find_keys(view, {keys.begin + done, keys.end});
      visit(stretch, done);
      done += stretch.tokens.size();
    }
  }

  // The keys that the window leaves to a query.
  Range band(Index query) const {
    return Range{query + band_.begin, query + band_.end}.within({0, k_tokens.size()});
  }

  Inputs<ViewJet> inputs;
  Outputs<ViewJet> cotangents;
  Outputs<View> outputs, first_outputs;
  Inputs<View> gradients, first_gradients;
  Layout<View> layout;
  View whole_lse;
  Index group, dim, value_dim;
  Index sequence = 0, kv_head = 0;
  Range q_tokens = {}, k_tokens = {};  // within the batch row, as if no keys were paged
  Index offset = 0;                    // the key that is level with query 0

 private:
  Index fastest_batch_axis() const {
    return shares_keys() ? call_.schedule.inner_axis : call_.schedule.batch_axes - 1;
  }
  bool has_next_along(Index axis) const {
    return place_[axis] + 1 < call_.schedule.unit_sizes[axis];
  }

  ALWAYS_INLINE void point(View& view, const Operand* operand, bool is_pool = false) const {
    if (operand && operand->data) view = batch_row(*operand, is_pool);
  }

  NEVER_INLINE View batch_row(const Operand& operand, bool is_pool) const {
    const Index axes = call_.schedule.batch_axes;
    View view{start_of(operand, is_pool), operand.dtype, operand.item_size};
    for (Index axis = axes; axis < operand.rank; axis++) {
      view.stride[axis - axes] = operand.size(axis) == 1 ? 0 : operand.stride(axis);
    }
    const Index fastest = fastest_batch_axis();
    if (operand.size(fastest) > 1) view.batch_stride = operand.stride(fastest);
    if (is_pool) view.block_stride = operand.stride(axes - 1);
    view.is_summed = operand.is_summed;
    return view;
  }

  // The caller checks the offsets and the table. Clamping them keeps memory safe if they have
  // changed since.
  Range tokens(const View& cu_seqlens, Index total, Index longest) const {
    if (!cu_seqlens) return {0, total};
    const Index begin = clamp<Index>(cu_seqlens.integer(sequence), 0, total);
    return {begin, clamp(cu_seqlens.integer(sequence + 1), begin, min(total, begin + longest))};
  }

  void find_sequence() {
    const Options& options = call_.options;
    const Index axes = call_.schedule.batch_axes;
    const Index keys = is_paged() ? INT32_MAX : call_.inputs[0].k->size(axes);
    q_tokens = tokens(layout.cu_seqlens_q, call_.inputs[0].q->size(axes), options.longest_q);
    k_tokens = tokens(layout.cu_seqlens_k, keys, options.longest_k);
    offset = options.has_q_offset ? options.q_offset : k_tokens.size() - q_tokens.size();
    if (layout.q_offsets) offset = layout.q_offsets.integer(sequence);

    using Wide = __int128_t;  // an offset and a window may each fill 64 bits
    const Range all = {-q_tokens.size(), k_tokens.size()};
    const auto edge = [&](Wide shift) {
      return Index(clamp<Wide>(offset + shift, all.begin, all.end));
    };
    band_.begin = options.window_left < 0 ? all.begin : edge(-Wide{options.window_left});
    band_.end = options.window_right < 0 ? all.end : edge(Wide{options.window_right} + 1);
  }

  const Call& call_;
  const Index* place_ = nullptr;
  Index part_ = 0;
  Index blocks_ = 0, page_size_ = 0;
  Range band_ = {};
};
