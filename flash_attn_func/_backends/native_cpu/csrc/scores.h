// The pointwise stage, from Z = scale Q K' to the scores S, and its pullback:
//
//     S = score_mod(c tanh(Z / c)) - slope * distance + mask, or -inf for a hidden pair
//
// Every pass goes through here, on jets. The scale is in Q already.
#pragma once

#include "lift.h"
#include "long_sums.h"
#include "visibility.h"

class ScoreStage {
 public:
  ScoreStage(const Call& call, const Unit& unit, const Block& block, Visibility& visibility,
             Program* program, Lift& lift, Index most_columns)
      : unit_(unit),
        block_(block),
        visibility_(visibility),
        program_(program),
        lift_(lift),
        // A larger cap changes no score, and would make Z / c subnormal.
        softcap_(Real(min(call.options.softcap, IS_DOUBLE ? 1e280 : 1e28))),
        has_softcap_(call.options.softcap != 0),
        mask_terms_(TERMS > 1 && call.inputs[0].mask ? 1 : 0, most_columns) {}

  // Whether dS/dZ is other than 1, so that `apply` must keep it for `pull_back`.
  static bool has_derivative(const Call& call) { return PULLBACK && call.options.softcap != 0; }

  // Turns a row of Z into S, in place.
  ALWAYS_INLINE void apply(Index r, JetRow scores, JetRow derivative) {
    const Row row = block_.row(r);
    if (program_) {
      apply_program(r, scores, derivative);
    } else if (has_softcap_ || adds()) {
      modify(row, scores, derivative, CAP | ADD);
    }
    visibility_.hide_outside_band(block_, row, scores[0]);
  }

  // Adds a row of dS to the gradients of the mask, the slopes and the captured tensors, and
  // turns it into dZ. The row must have a key.
  ALWAYS_INLINE void pull_back(Index r, JetRow d_scores, JetRow derivative, const Real* weights) {
    const Row row = block_.row(r);
    if (unit_.gradients.mask) add_mask_gradient(row, d_scores[LAST]);
    if (unit_.gradients.slopes) add_slope_gradient(row, d_scores[LAST]);
    if (program_) program_->pull_back(r, d_scores, weights);
    if (!has_softcap_) return;
    for (Index column = 0; column < block_.columns(); column += LANES) {
      const VectorJet d_raw = d_scores.at(column) * derivative.at(column);
      d_scores.set(column, only_where(load(weights + column) != 0, d_raw));
    }
  }

 private:
  enum Step { CAP = 1, ADD = 2 };  // before score_mod, and after it

  bool adds() const { return unit_.inputs.slopes[0] || visibility_.has_bias(); }
  const Real* bias_of(Row row) {
    return visibility_.has_bias() ? visibility_.bias(block_, row) : nullptr;
  }

  NEVER_INLINE void apply_program(Index r, JetRow scores, JetRow derivative) {
    const Row row = block_.row(r);
    if (TERMS == 1 && !PULLBACK && program_->has_fault(r, bias_of(row))) throw ProgramFault{};
    if (has_softcap_) modify(row, scores, derivative, CAP);
    program_->modify(r, scores);
    if (adds()) modify(row, scores, derivative, ADD);
    program_->hide(r, scores[0]);
  }

  NEVER_INLINE void modify(Row row, JetRow scores, JetRow derivative, int steps) {
    const Real* bias = steps & ADD ? bias_of(row) : nullptr;
    const bool has_softcap = steps & CAP && has_softcap_;
    const bool has_slope = steps & ADD && unit_.inputs.slopes[0];
    const bool mask_moves = steps & ADD && read_mask_terms(row);
    const JetRow mask_terms = mask_terms_.row(0);
    const Real softcap = softcap_, inverse_softcap = has_softcap ? 1 / softcap : 0;
    const double position = position_of(row);
    Jet<Real> slope;
    for (int s = 0; s < TERMS; s++)
      slope[s] = unit_.inputs.slopes[s].number(unit_.sequence, row.head);

    for (const Run run : block_.runs()) {
      for (Index key = run.padded().begin; key < run.keys.end; key += LANES) {
        const Index column = run.column(key);
        VectorJet x = scores.at(column);
        if (has_softcap) {
          const ValueAndDerivative capped = tanh(x * inverse_softcap);
          x = capped.value * softcap;
          if (PULLBACK) derivative.set(column, capped.derivative);
        }
        if (has_slope) x = x - slope * distance(key, position);
        if (bias) {
          const Vector added = load(bias + column);
          x[0] = added == -INFINITE ? added : x[0] + added;  // hides a NaN score too
        }
        if (mask_moves) {
          UNROLLED for (int s = 1; s < TERMS; s++) x[s] += load(mask_terms[s] + column);
        }
        scores.set(column, x);
      }
    }
  }

  // Copies the mask's derivatives for a row, if it has any.
  bool read_mask_terms(Row row) {
    if (support_of(unit_.inputs.mask).bits <= 1) return false;
    for (int s = 1; s < TERMS; s++) {
      const View& mask = unit_.inputs.mask[s];
      for (const Run& run : block_.runs()) {
        const Range keys = {run.padded().begin, run.keys.end};
        Real* to = mask_terms_.term(s) + run.column(keys.begin);
        if (mask) {
          mask.read(mask.address(row.head, row.query, keys.begin), keys.size(), to);
        } else {
          fill(to, keys.size(), 0);
        }
      }
    }
    return true;
  }

  double position_of(Row row) const { return double(unit_.offset) + double(row.query); }

  static ALWAYS_INLINE Vector distance(Index first_key, double position) {
    return abs(lane_numbers() + Real(double(first_key) - position));
  }

  NEVER_INLINE void add_mask_gradient(Row row, const Real* d_scores) const {
    const View& gradient = unit_.gradients.mask;
    if (gradient.stride[2] == 0) {  // one number for all keys
      const Real total = sum_of_lanes(sum_over_columns(
          {0, block_.columns()}, [&](Index column) { return load(d_scores + column); }));
      lift_.expect_finite(__builtin_isfinite(total));
      return gradient.write(gradient.address(row.head, row.query), 1, &total, lift_.inverse());
    }
    lift_.expect_finite(all_finite(d_scores, block_.columns()));
    for (const Run& run : block_.runs()) {
      gradient.write(gradient.address(row.head, row.query, run.keys.begin), run.keys.size(),
                     d_scores + run.column(run.keys.begin), lift_.inverse());
    }
  }

  // A row of dS sums to the lse's cotangent. Using that for the distance to the nearest key keeps
  // far-away rows from magnifying the sum's rounding error. A part of a row has no known sum.
  NEVER_INLINE void add_slope_gradient(Row row, const Real* d_scores) const {
    const double position = position_of(row);
    const Range keys = {block_.runs().begin()->keys.begin, (block_.runs().end() - 1)->keys.end};
    const double nearest =
        unit_.whole_lse ? position : clamp(position, double(keys.begin), double(keys.end - 1));
    double total = __builtin_fabs(position - nearest) * lse_cotangent(row) / lift_.inverse();
    for (const Run run : block_.runs()) {
      total += sum_of_lanes(sum_over_columns(run.padded(), [&](Index key) {
        return load(d_scores + run.column(key)) * distance(key, nearest);
      }));
    }
    *reinterpret_cast<double*>(unit_.gradients.slopes.address(unit_.sequence, row.head)) -= total;
  }

  Real lse_cotangent(Row row) const {
    return unit_.cotangents.lse[LAST].number(row.head, unit_.token(row));
  }

  const Unit& unit_;
  const Block& block_;
  Visibility& visibility_;
  Program* const program_;
  Lift& lift_;
  const Real softcap_;
  const bool has_softcap_;
  JetMatrix mask_terms_;
};
