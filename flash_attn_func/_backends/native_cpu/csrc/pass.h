// A pass of attention over the rows of a unit, with one thread's scratch memory. On jets:
//
//     Z = scale Q K'    S = scores(Z)    P = softmax(S)    O = (P M) V
//
//     dP = M (G V')     dS = P (dP - r(P dP) + dlse)       dZ = dS dS/dZ
//     dQ = scale dZ K   dK = scale dZ' Q                   dV = (P M)' G
//
// M holds the dropout factors, G is the cotangent of O, and r is a row sum. The result is the last
// term of O and the lse, or of the gradients, and on request term 0 too. Nothing depends on a saved
// out or lse, unless the call gives a `whole_lse`. P and dS are lifted, as lift.h explains.
#pragma once

#include "dropout.h"
#include "kept_weights.h"
#include "key_part.h"
#include "pool.h"
#include "softmax.h"

class Pass {
 public:
  Pass(const Call& call, Lift& lift) : call_(call), lift_(lift) {}

  // Runs every `row_parts`th block of a unit, starting with block `row_part`.
  void run(const Index* place, Index part, Index row_part) {
    unit_.move_to(place, part);
    visibility_.start_unit();
    if (program_.get()) program_.get()->start_unit();
    find_supports();
    has_weights_ = sizes_.kept_rows && repeats_weights(place, row_part);
    divide_keys();
    const Index step = sizes_.rows * call_.schedule.row_parts;
    for (Index first = row_part * sizes_.rows; first < unit_.rows(); first += step) {
      prefetch_around(first, first + step);
      start_block(block_rows(first));
      if constexpr (PULLBACK) {
        pull_back(first + step >= unit_.rows());
      } else {
        push_forward();
      }
    }
    if constexpr (PULLBACK) {
      in_each_part([](KeyPart& each) {
        each.for_each_term([](KeyGradients& sums) { sums.k.finish_unit(), sums.v.finish_unit(); });
      });
      if (program_.get()) program_.get()->finish_unit();
    }
  }

 private:
  // Gives each part an equal share of the keys that the first block sees.
  void divide_keys() {
    const Index count = parts_.size();
    if (count > 1) {
      block_.start(block_rows(0));
      if (block_.rows()) visibility_.survey(block_);
    }
    for (Index i = 0, begin = 0; i < count; i++) {
      KeyPart& part = parts_[i];
      const Index end = i + 1 == count ? unit_.k_tokens.size()
                                       : block_.tile_start(block_.columns() * (i + 1) / count);
      part.keys = {std::exchange(begin, end), end};
      if (!PULLBACK) continue;
      part.for_each_term(
          [&](KeyGradients& sums) { sums.k.start_unit(part.keys), sums.v.start_unit(part.keys); });
    }
  }

  template <class Step>
  void in_each_part(Step step) {
    const auto run = [&](Index i) __attribute__((noinline)) { step(parts_[i]); };
    if (parts_.size() == 1) return run(0);
    Counter next;
    on_threads(call_.pool, parts_.size(), [&] {
      for (Index i; (i = next.take()) < parts_.size();) run(i);
    });
  }

  // Adds in a fixed order.
  RowSums& total_row_sums() {
    for (Index i = 1; i < parts_.size(); i++) parts_[0].row_sums.add(block_, parts_[i].row_sums);
    return parts_[0].row_sums;
  }

  Range block_rows(Index first) const { return {first, min(first + sizes_.rows, unit_.rows())}; }

  // Whether the previous unit differed from this one only along the inner axis.
  bool repeats_weights(const Index* place, Index row_part) {
    const Schedule& schedule = call_.schedule;
    Index source = row_part;
    for (Index axis = 0; axis < schedule.batch_axes + 2; axis++) {
      if (axis != schedule.inner_axis) source = source * schedule.unit_sizes[axis] + place[axis];
    }
    return std::exchange(weight_source_, source) == source;
  }

  // Asks for the inputs of the next block, which may be the next unit's first, and for the memory
  // that this block's results go to.
  NEVER_INLINE void prefetch_around(Index first, Index next) {
    Prefetcher& prefetcher = parts_[0].prefetcher;
    const Index group = unit_.group;
    const auto request = [&](const View& view, Index first_row, Index dim) {
      if (!view) return;
      const Range rows = block_rows(first_row);
      const Range tokens = {unit_.q_tokens.begin + divide(rows.begin, group).quotient,
                            unit_.q_tokens.begin + divide(rows.end - 1, group).quotient + 1};
      for (Index member = 0; member < group; member++) {
        prefetcher.request(view, tokens, unit_.kv_head * group + member, dim);
      }
    };
    const bool is_last = next >= unit_.rows();
    const auto request_next = [&](const View& view, Index dim) {
      request(is_last ? unit_.in_next_unit(view, group) : view, is_last ? 0 : next, dim);
    };
    for (int s = 0; s < TERMS; s++) {
      request_next(unit_.inputs.q[s], unit_.dim);
      if (PULLBACK) request_next(unit_.cotangents.out[s], unit_.value_dim);
    }
    if (TERMS > 1) request(unit_.first_outputs.out, first, unit_.value_dim);
    if (!PULLBACK) return request(unit_.outputs.out, first, unit_.value_dim);
    if (TERMS > 1) request(unit_.first_gradients.q, first, unit_.dim);
    request(unit_.gradients.q, first, unit_.dim);
    if (first > 0 || unit_.k_tokens.size() > TILES_IN_CACHE * TILE) return;
    prefetcher.request(unit_.gradients.k, unit_.k_tokens, unit_.kv_head, unit_.dim);
    prefetcher.request(unit_.gradients.v, unit_.k_tokens, unit_.kv_head, unit_.value_dim);
  }

  void find_supports() {
    const Inputs<ViewJet>& x = unit_.inputs;
    const Support scores = q_.support() * support_of(x.k) + support_of(x.mask) +
                           support_of(x.slopes) + captured_support_;
    weight_support_ = scores * scores;  // term 0 is in it, and there are two directions at most
    const Support d_weights = d_out_.support() * support_of(x.v);
    d_score_support_ = weight_support_ * (d_weights + support_of(unit_.cotangents.lse));
  }

  void start_block(Range rows) {
    block_.start(rows);
    visibility_.survey(block_);
    dropout_.start_block();
    weights_.reshape(block_.rows(), block_.columns());
    q_.read(block_, scale_);
    if constexpr (PULLBACK) {
      d_out_.read(block_, 1);
      d_scores_.reshape(block_.rows(), block_.columns());
      derivatives_.reshape(block_.rows(), block_.columns());
    }
    in_each_part([&](KeyPart& part) {
      multiply_into_pairs(block_, part.keys, q_, part.k_for_pairs, weights_, has_weights_ ? 1 : 0,
                          part.prefetcher);
      if (!PULLBACK || !needs_d_scores_) return;
      multiply_into_pairs(block_, part.keys, d_out_, part.v_for_pairs, d_scores_, 0,
                          part.prefetcher);
    });
  }

  // Each step runs on several rows in turn, so that the latencies of their reductions overlap.
  template <class Steps>
  ALWAYS_INLINE void in_groups_of_rows(Steps steps) {
    const Index size = sizes_.rows_in_cache(block_.columns());
    for (Index first = 0; first < block_.rows(); first += size) {
      steps(Range{first, min(first + size, block_.rows())});
    }
  }

  // Takes `weights_` from Z to the point where the softmax knows its totals.
  NEVER_INLINE void start_softmax(Range rows) {
    const Index columns = block_.columns();
    const Index first = block_.first_row();
    for (Index r = rows.begin; r < rows.end; r++) {
      if (!has_weights_ || TERMS > 1) {
        score_stage_.apply(r, weights_.row(r), derivative_row(r));
      }
      if (has_weights_) continue;
      if (PULLBACK && TERMS == 1 && unit_.whole_lse) {
        const Row row = block_.row(r);
        softmax_[r].use_whole_lse(unit_.whole_lse.number(row.head, unit_.token(row)));
      } else {
        softmax_[r].find_peak(weights_.row(r), columns);
      }
    }
    for (Index r = rows.begin; r < rows.end; r++) {
      if (has_weights_) {
        kept_weights_.restore(first + r, softmax_[r], weights_.row(r)[0], columns);
      } else {
        softmax_[r].exponentiate(weights_.row(r), columns, lift_);
        kept_weights_.keep(first + r, softmax_[r], weights_.row(r)[0], columns);
      }
    }
    for (Index r = rows.begin; TERMS >= 2 && r < rows.end; r++) {
      softmax_[r].differentiate_lse<1>(weights_.row(r), columns);
    }
    for (Index r = rows.begin; TERMS >= 4 && r < rows.end; r++) {
      softmax_[r].differentiate_lse<2>(weights_.row(r), columns);
    }
  }

  void push_forward() {
    in_groups_of_rows([&](Range rows) {
      start_softmax(rows);
      for (Index r = rows.begin; r < rows.end; r++) {
        if (TERMS > 1) softmax_[r].store_numerators(weights_.row(r), block_.columns());
        dropout_.apply(block_.row(r), weights_.row(r));
      }
    });
    if (TERMS > 1 && unit_.first_outputs.out) write_outputs(0, unit_.first_outputs);
    write_outputs(LAST, unit_.outputs);
  }

  // It is cheaper to normalise the output than the weights.
  void write_outputs(int term, const Outputs<View>& outputs) {
    in_each_part([&](KeyPart& part) {
      part.row_sums.compute(term, block_, part.keys, weights_, weight_support_, part.summed_tiles);
    });
    RowSums& sums = total_row_sums();
    for (Index r = 0; r < block_.rows(); r++) {
      const Row row = block_.row(r);
      sums.scale_row(r, softmax_[r].normaliser());
      const Real lse = softmax_[r].lse(term);
      if (term > 0) lift_.expect_finite(__builtin_isfinite(lse));
      *reinterpret_cast<Real*>(outputs.lse.address(row.head, unit_.token(row))) = lse;
    }
    sums.write(block_, outputs.out, 1);
  }

  void pull_back(bool is_last_block) {
    in_groups_of_rows([&](Range rows) {
      start_softmax(rows);
      if (needs_d_scores_) find_d_scores(rows);
      for (Index r = rows.begin; r < rows.end; r++) {
        if (!needs_d_scores_) softmax_[r].store_weights(weights_.row(r), block_.columns());
        dropout_.apply(block_.row(r), weights_.row(r));
        // Its weights are zero, but 0 * NaN would reach the gradients of the keys.
        if (!softmax_[r].has_key()) q_.clear_row(r), d_out_.clear_row(r);
      }
    });
    if (COUPLES) q_.finish(block_.rows()), d_out_.finish(block_.rows());
    if (TERMS > 1) add_gradients(0, &KeyPart::first, unit_.first_gradients, is_last_block);
    add_gradients(LAST, &KeyPart::last, unit_.gradients, is_last_block);
  }

  void add_gradients(int term, KeyGradients KeyPart::* sums, const Inputs<View>& gradients,
                     bool is_last_block) {
    if (!gradients.q && !gradients.k && !gradients.v) return;
    in_each_part([&](KeyPart& part) {
      (part.*sums).v.add(block_, weights_, weight_support_, d_out_, is_last_block);
      (part.*sums).k.add(block_, d_scores_, d_score_support_, q_, is_last_block);
      if (!gradients.q) return;
      part.row_sums.compute(term, block_, part.keys, d_scores_, d_score_support_,
                            part.summed_tiles);
    });
    if (gradients.q) total_row_sums().write(block_, gradients.q, scale_);
  }

  // Finishes P in `weights_`, and takes `d_scores_` from G V' to dZ.
  NEVER_INLINE void find_d_scores(Range rows) {
    const Index columns = block_.columns();
    for (Index r = rows.begin; r < rows.end; r++) {
      dropout_.apply(block_.row(r), d_scores_.row(r));
      softmax_[r].store_weights(weights_.row(r), d_scores_.row(r), columns);
    }
    for (Index r = rows.begin; r < rows.end; r++) {
      const Row row = block_.row(r);
      Jet<Real> d_lse;
      for (int s = 0; s < TERMS; s++) {
        d_lse[s] = unit_.cotangents.lse[s].number(row.head, unit_.token(row));
      }
      softmax_[r].pull_back(weights_.row(r), d_scores_.row(r), d_lse, columns);
      if (!softmax_[r].has_key()) continue;
      score_stage_.pull_back(r, d_scores_.row(r), derivative_row(r), weights_.row(r)[0]);
    }
  }

  JetRow derivative_row(Index r) const {
    return ScoreStage::has_derivative(call_) ? derivatives_.row(r) : JetRow{};
  }

  static bool has_any(const Operand* const (&tensors)[MOST_CAPTURED]) {
    for (const Operand* tensor : tensors) {
      if (tensor) return true;
    }
    return false;
  }

  Support support_of_captured() const {
    Support support;
    for (int s = 0; call_.program && s < TERMS; s++) {
      support.bits |= unsigned{has_any(call_.program->captured[s])} << s;
    }
    return support;
  }

  static Index size_if(bool needed, Index size) { return needed ? size : 0; }

  const Call& call_;
  Lift& lift_;
  const Inputs<const Operand*>& wanted_ = call_.gradients;
  const bool needs_d_scores_ = wanted_.q || wanted_.k || wanted_.mask || wanted_.slopes ||
                               (call_.program && has_any(call_.program->gradients));
  const Support captured_support_ = support_of_captured();
  const Real scale_ = Real(call_.options.scale);

  Unit unit_{call_};
  const Sizes sizes_{call_, unit_};
  Block block_{unit_, sizes_.rows, sizes_.columns};
  const OwnProgram program_{call_, unit_, block_, sizes_.rows, sizes_.columns};
  Visibility visibility_{call_, unit_, program_.get(), sizes_.columns};
  ScoreStage score_stage_{call_, unit_, block_, visibility_, program_.get(), lift_, sizes_.columns};
  Dropout dropout_{call_, unit_, block_, sizes_.columns};
  Buffer<RowSoftmax> softmax_{sizes_.rows};
  Objects<KeyPart> parts_{call_.schedule.key_parts, call_, unit_, sizes_, needs_d_scores_, &lift_};
  Support weight_support_, d_score_support_;

  KeptWeights kept_weights_{sizes_.kept_rows, sizes_.columns};
  Index weight_source_ = -1;  // names the units that the kept weights belong to
  bool has_weights_ = false;  // of the current unit

  QueryRows q_{unit_.inputs.q, unit_.dim, sizes_.rows};
  JetMatrix weights_{sizes_.rows, sizes_.columns};  // Z, then S, then P M

  QueryRows d_out_{unit_.cotangents.out, unit_.value_dim, size_if(PULLBACK, sizes_.rows)};
  JetMatrix d_scores_{size_if(needs_d_scores_, sizes_.rows), sizes_.columns};  // dP, dS, then dZ
  JetMatrix derivatives_{size_if(ScoreStage::has_derivative(call_), sizes_.rows), sizes_.columns};
};
