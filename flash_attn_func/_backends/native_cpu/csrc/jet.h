// Jets: polynomials in e_0 .. e_(n-1) with e_i^2 = 0. Term s multiplies the e_i whose bit is set
// in s. A formula evaluated on jets is its own derivative: see docs/derivatives.md.
#pragma once

#include "elementary.h"

template <class T>
struct Jet {
  T term[TERMS];

  ALWAYS_INLINE T& operator[](int s) { return term[s]; }
  ALWAYS_INLINE const T& operator[](int s) const { return term[s]; }
};

using VectorJet = Jet<Vector>;

constexpr bool is_subset(int t, int s) { return (t & s) == t; }

template <class T>
ALWAYS_INLINE VectorJet operator+(VectorJet a, const Jet<T>& b) {
  UNROLLED for (int s = 0; s < TERMS; s++) a[s] += b[s];
  return a;
}

template <class T>
ALWAYS_INLINE VectorJet operator-(VectorJet a, const Jet<T>& b) {
  UNROLLED for (int s = 0; s < TERMS; s++) a[s] -= b[s];
  return a;
}

ALWAYS_INLINE VectorJet operator*(VectorJet a, Real factor) {
  UNROLLED for (int s = 0; s < TERMS; s++) a[s] *= factor;
  return a;
}

ALWAYS_INLINE VectorJet operator*(const Jet<Real>& a, Vector factor) {
  VectorJet product;
  UNROLLED for (int s = 0; s < TERMS; s++) product[s] = a[s] * factor;
  return product;
}

// The sum of a[t] b[s - t] over the subsets t of s that contain `required`.
ALWAYS_INLINE Vector product_term(const VectorJet& a, const VectorJet& b, int s, int required = 0) {
  Vector total = a[s] * b[0];
  UNROLLED for (int t = 0; t < TERMS; t++) {
    if (t != s && is_subset(t, s) && is_subset(required, t)) total += a[t] * b[s ^ t];
  }
  return total;
}

ALWAYS_INLINE VectorJet operator*(const VectorJet& a, const VectorJet& b) {
  VectorJet product;
  UNROLLED for (int s = 0; s < TERMS; s++) product[s] = product_term(a, b, s);
  return product;
}

// Term s of f(x), by the chain rule in one direction of s. Reads only earlier terms of f'(x).
ALWAYS_INLINE Vector chain_term(const VectorJet& x, const VectorJet& derivative, int s) {
  return product_term(x, derivative, s, s & -s);
}

// exp(x), given its term 0. x[0] is not read.
ALWAYS_INLINE VectorJet exp_from(Vector value, const VectorJet& x) {
  VectorJet y{{value}};
  UNROLLED for (int s = 1; s < TERMS; s++) y[s] = chain_term(x, y, s);
  return y;
}

struct ValueAndDerivative {
  VectorJet value, derivative;
};

ALWAYS_INLINE ValueAndDerivative tanh(const VectorJet& x) {
  VectorJet y{{tanh(x[0])}}, derivative{{1 - y[0] * y[0]}};
  UNROLLED for (int s = 1; s < TERMS; s++) {
    y[s] = chain_term(x, derivative, s);
    derivative[s] = -product_term(y, y, s);
  }
  return {y, derivative};
}

// Zero in the other lanes, even where x is NaN.
ALWAYS_INLINE VectorJet only_where(Flags flags, VectorJet x) {
  UNROLLED for (int s = 0; s < TERMS; s++) x[s] = flags ? x[s] : Vector{};
  return x;
}

// A row of jets in memory, each term contiguous.
struct JetRow {
  Real* data;
  Index term_stride;

  ALWAYS_INLINE Real* operator[](int s) const { return data + s * term_stride; }

  ALWAYS_INLINE VectorJet at(Index column) const {
    VectorJet x;
    UNROLLED for (int s = 0; s < TERMS; s++) x[s] = load((*this)[s] + column);
    return x;
  }
  ALWAYS_INLINE void set(Index column, const VectorJet& x) const {
    UNROLLED for (int s = 0; s < TERMS; s++) store((*this)[s] + column, x[s]);
  }
};

// Which terms of a jet may be other than zero. Matrix products skip the rest.
struct Support {
  unsigned bits = 0;

  bool has(int s) const { return bits >> s & 1; }
  Support operator+(Support other) const { return {bits | other.bits}; }
  Support operator*(Support other) const {
    Support product;
    for (int s = 0; s < TERMS; s++) {
      for (int t = 0; t <= s; t++) {
        if (is_subset(t, s) && has(t) && other.has(s ^ t)) product.bits |= 1u << s;
      }
    }
    return product;
  }
};
