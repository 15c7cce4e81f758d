// The softmax of one row of jets, and its pullback. Call the steps in the order written here.
//
// A pair whose weight is exactly zero takes no part, whatever its score's derivatives hold. What
// goes into the row is lifted, and what this class keeps is not.
#pragma once

#include "lift.h"
#include "long_sums.h"

class RowSoftmax {
 public:
  ALWAYS_INLINE void find_peak(JetRow scores, Index columns) {
    const Real* values = scores[0];
    Vector peaks[4];  // independent, to hide the latency of max
    UNROLLED for (Vector& peak : peaks) peak = splat(-INFINITE);
    Index column = 0;
    for (; column + 4 * LANES <= columns; column += 4 * LANES) {
      UNROLLED for (int i = 0; i < 4; i++) {
        peaks[i] = max(load(values + column + i * LANES), peaks[i]);
      }
    }
    for (; column < columns; column += LANES) peaks[0] = max(load(values + column), peaks[0]);
    const Real peak = max_of_lanes(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])));
    peak_ = peak == -INFINITE ? 0 : peak;  // max passes over a NaN, but the total keeps it
    is_whole_ = true;
  }

  // In place of find_peak, for a row that holds only some keys of its softmax.
  void use_whole_lse(Real lse) { peak_ = lse == -INFINITE ? 0 : lse, is_whole_ = false; }

  // Replaces term 0 of the scores with exp(S - peak).
  ALWAYS_INLINE void exponentiate(JetRow scores, Index columns, const Lift& lift) {
    Real* values = scores[0];
    const Real peak = peak_;
    const Vector sums = sum_over_columns({0, columns}, [&](Index column) INLINED {
      const Vector numerators = lifted_exp(load(values + column) - peak);
      store(values + column, numerators);
      return numerators;
    });
    for (Index column = 0; !lift.is_on() && column < columns; column += LANES) {
      store(values + column, load(values + column) * INVERSE_LIFT);
    }
    inverse_lift_ = lift.inverse();
    total_ = sum_of_lanes(sums) * INVERSE_LIFT;
    normaliser_ = !has_key() ? 0 : is_whole_ ? 1 / total_ : 1;
    lse_ = {};
  }

  // Finds the lse's derivatives of one order, given the lower ones. P = exp(S - lse) sums to a
  // constant, so a term of the lse is the row sum of that term of P, taken while it is still zero.
  template <int ORDER>
  ALWAYS_INLINE void differentiate_lse(JetRow scores, Index columns) {
    const VectorJet sums = sum_over_columns({0, columns}, [&](Index column) INLINED {
      const VectorJet x = scores.at(column);
      return only_where(x[0] != 0, weights(x));
    });
    UNROLLED for (int s = 1; s < TERMS; s++) {
      if (__builtin_popcount(s) == ORDER) lse_[s] = sum_of_lanes(sums[s]) * inverse_lift_;
    }
  }

  // Replaces the scores with P / normaliser(). Term 0 is that already.
  ALWAYS_INLINE void store_numerators(JetRow scores, Index columns) const {
    const Jet<Real> lse = lse_;  // no store can alias a copy
    for (Index column = 0; column < columns; column += LANES) {
      const VectorJet x = scores.at(column);
      const VectorJet numerators = only_where(x[0] != 0, exp_from(x[0], x - lse));
      UNROLLED for (int s = 1; s < TERMS; s++) store(scores[s] + column, numerators[s]);
    }
  }

  // Replaces the scores with P.
  ALWAYS_INLINE void store_weights(JetRow scores, Index columns) const {
    const RowSoftmax row = *this;
    for (Index column = 0; column < columns; column += LANES) {
      const VectorJet x = scores.at(column);
      scores.set(column, only_where(x[0] != 0, row.weights(x)));
    }
  }

  // Replaces the scores with P, and finds r(P dP).
  ALWAYS_INLINE void store_weights(JetRow scores, JetRow d_weights, Index columns) {
    const RowSoftmax row = *this;
    const VectorJet sums = sum_over_columns({0, columns}, [&](Index column) INLINED {
      const VectorJet x = scores.at(column);
      const VectorJet p = only_where(x[0] != 0, row.weights(x));
      scores.set(column, p);
      return p * only_where(x[0] != 0, d_weights.at(column));
    });
    UNROLLED for (int s = 0; s < TERMS; s++) {
      mean_d_weight_[s] = is_whole_ ? sum_of_lanes(sums[s]) * inverse_lift_ : 0;
    }
  }

  // Replaces dP with dS = P (dP - r(P dP) + dlse).
  ALWAYS_INLINE void pull_back(JetRow weights, JetRow d_weights, const Jet<Real> d_lse,
                               Index columns) const {
    const Jet<Real> mean = mean_d_weight_;
    for (Index column = 0; column < columns; column += LANES) {
      const VectorJet p = weights.at(column);
      d_weights.set(column, only_where(p[0] != 0, p * (d_weights.at(column) - mean + d_lse)));
    }
  }

  bool has_key() const { return total_ != 0; }
  Real normaliser() const { return normaliser_; }

  Real lse(int term) const {
    if (term > 0) return lse_[term];
    if (!has_key()) return -INFINITE;
    return peak_ + (IS_DOUBLE ? Real(__builtin_log(total_)) : __builtin_logf(float(total_)));
  }

 private:
  // Centring the derivatives before they are multiplied keeps large ones from cancelling.
  ALWAYS_INLINE VectorJet weights(const VectorJet& x) const {
    return exp_from(x[0] * normaliser_, x - lse_);
  }

  Real peak_, total_, normaliser_, inverse_lift_;
  Jet<Real> lse_;  // but for term 0
  Jet<Real> mean_d_weight_;
  bool is_whole_;
};
