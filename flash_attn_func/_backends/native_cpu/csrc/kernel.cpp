// The entry point: cuts a call into tasks, which torch's threads take as they come free. No two
// tasks write the same memory, so the result does not depend on who takes which.
#include "message.h"
#include "pass.h"
#include "pool.h"
#include "shapes.h"
#include "summed_gradients.h"

namespace {

class Tasks {
 public:
  Tasks(const Call& call, Lift& lift) : call_(call), schedule_(call.schedule), lift_(lift) {
    for (Index axis = 0; axis < axes(); axis++) {
      (schedule_.unit_is_summed[axis] ? summed_units_ : free_units_) *= schedule_.unit_sizes[axis];
    }
  }

  Status status() const { return Status(status_); }

  // What each thread runs.
  void work() noexcept {
    const Index count = free_units_ * parts();
    try {
      Pass pass(call_, lift_);
      Buffer<Index> place(axes());
      for (Range tasks; !(tasks = take(count)).empty();) {
        for (Index task = tasks.begin; task < tasks.end; task++) run(task, pass, place.data());
      }
    } catch (const std::bad_alloc&) {
      fail(Status::OUT_OF_MEMORY);
    } catch (const PoolFailure&) {
      fail(Status::POOL_FAILED);
    } catch (const ProgramFault&) {
      fail(Status::PROGRAM_FAULT);
    }
  }

 private:
  void fail(Status status) { __atomic_store_n(&status_, int32_t(status), __ATOMIC_RELAXED); }

  // Long runs of neighbours first, which a thread can prefetch; then short ones, to end together.
  Range take(Index count) {
    const Index size = max<Index>(1, (count - next_.peek()) / (4 * schedule_.threads));
    const Index first = next_.take(size);
    return {first, min(first + size, count)};
  }

  Index axes() const { return schedule_.batch_axes + 2; }
  Index parts() const { return schedule_.unit_parts * schedule_.row_parts; }

  void run(Index task, Pass& pass, Index* place) const {
    const auto [free_unit, part] = divide(task, parts());
    const auto [unit_part, row_part] = divide(part, schedule_.row_parts);
    unravel(free_unit, false, place);
    for (Index unit = first_unit(unit_part); unit < first_unit(unit_part + 1); unit++) {
      if (lift_.has_failed()) return;
      unravel(unit, true, place);
      pass.run(place, part, row_part);
    }
  }

  Index first_unit(Index unit_part) const {
    return divide(summed_units_ * unit_part, schedule_.unit_parts).quotient;
  }

  // Spreads a flat index over the summed axes, or over the others.
  void unravel(Index flat, bool summed, Index* place) const {
    const auto take = [&](Index axis) {
      if (bool(schedule_.unit_is_summed[axis]) != summed) return;
      const Division division = divide(flat, schedule_.unit_sizes[axis]);
      place[axis] = division.remainder;
      flat = division.quotient;
    };
    take(schedule_.inner_axis);
    for (Index axis = axes() - 1; axis >= 0; axis--) {
      if (axis != schedule_.inner_axis) take(axis);
    }
  }

  const Call& call_;
  const Schedule& schedule_;
  Lift& lift_;
  Index free_units_ = 1, summed_units_ = 1;
  Counter next_;
  int32_t status_ = int32_t(Status::DONE);
};

Status attempt(const Call& call, Lift& lift) {
  Tasks tasks(call, lift);
  // Where the keys are cut up, this thread takes every task, and the pool joins in its products.
  const Index threads = call.schedule.key_parts > 1 ? 1 : call.schedule.threads;
  on_threads(call.pool, threads, [&] { tasks.work(); });
  if (PULLBACK && lift.is_on()) SummedGradients(call).lower(lift);
  return tasks.status();
}

}  // namespace

Status attend(const Index* description, const Index* values) {
  const Message message{Cursor(description), Cursor(values)};
  const Call& call = message.call();
  if (!ShapeCheck(call).passes()) return Status::BAD_OPERANDS;
  // dq is lowered and scaled by one factor, which must be a normal number.
  const Real factor = Real(call.options.scale) * INVERSE_LIFT;
  try {
    for (bool lifts = __builtin_isnormal(factor);; lifts = false) {
      if (COUPLES && !lifts) return Status::NEEDS_FLOATS;  // which know what to do with NaN
      Lift lift(lifts);
      const Status status = attempt(call, lift);
      if (status != Status::DONE || !lift.has_failed()) return status;
      SummedGradients(call).clear();
    }
  } catch (const PoolFailure&) {
    return Status::POOL_FAILED;
  }
}
