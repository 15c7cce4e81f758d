// The gradients that tasks add to. Each is contiguous, with all its copies, and starts as zeros.
#pragma once

#include <initializer_list>

#include "lift.h"
#include "pool.h"

class SummedGradients {
 public:
  explicit SummedGradients(const Call& call) : call_(call) {}

  // The mask's is never lifted: it can be too large to visit twice.
  void lower(Lift& lift) const {
    for_each([&](const Operand& gradient) {
      if (&gradient == call_.gradients.mask) return;
      const Index count = count_of(gradient);
      Counter next;
      on_threads(call_.pool, count > SHARE ? call_.schedule.threads : 1, [&] {
        for (Index first; (first = next.take(SHARE)) < count;) {
          const Range some = {first, min(first + SHARE, count)};
          const bool is_wide = gradient.dtype == Dtype::FLOAT64;
          lift.expect_finite(is_wide ? lower<double>(gradient, some) : lower<Real>(gradient, some));
        }
      });
    });
  }

  void clear() const {
    for_each([&](const Operand& gradient) {
      __builtin_memset(gradient.data, 0, count_of(gradient) * gradient.item_size);
    });
  }

 private:
  static constexpr Index SHARE = 1 << 16;  // of the elements, which a thread takes at once

  template <class Visit>
  void for_each(Visit visit) const {
    const auto if_summed = [&](const Operand* x) {
      if (x && x->data && x->is_summed) visit(*x);
    };
    const Inputs<const Operand*>& all = call_.gradients;
    for (const Operand* x : {all.q, all.k, all.v, all.mask, all.slopes}) if_summed(x);
    const Inputs<const Operand*>& first = call_.first_gradients;
    for (const Operand* x : {first.q, first.k, first.v}) if_summed(x);
    if (!call_.program) return;
    for (const Operand* x : call_.program->gradients) if_summed(x);
  }

  Index count_of(const Operand& gradient) const {
    Index count = gradient.copy_stride ? call_.schedule.unit_parts * call_.schedule.row_parts : 1;
    for (Index axis = 0; axis < gradient.rank; axis++) count *= gradient.size(axis);
    return count;
  }

  // Returns whether they are finite.
  template <class T>
  static bool lower(const Operand& gradient, Range some) {
    constexpr int STEP = VECTOR_BYTES / sizeof(T);
    using Numbers = typename VectorType<T, STEP>::Unaligned;
    T* numbers = reinterpret_cast<T*>(gradient.data);
    Numbers zeros = {};  // x - x is NaN for NaN and for infinity
    Index i = some.begin;
    for (; i + STEP <= some.end; i += STEP) {
      const Numbers x = *reinterpret_cast<Numbers*>(numbers + i);
      zeros += x - x;
      *reinterpret_cast<Numbers*>(numbers + i) = x * T{INVERSE_LIFT};
    }
    T zero = 0;
    for (int lane = 0; lane < STEP; lane++) zero += zeros[lane];
    for (; i < some.end; i++) {
      zero += numbers[i] - numbers[i];
      numbers[i] *= INVERSE_LIFT;
    }
    return zero == 0;
  }

  const Call& call_;
};
