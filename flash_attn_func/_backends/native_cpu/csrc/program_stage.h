// Runs the formulas that formulas.py generates for one pass of one program.
#pragma once

#include "program.h"
#include "program_survey.h"

namespace program {

template <class Formulas>
class Stage final : public Program {
 public:
  Stage(const Call& call, const Unit& unit, const Block& block, Index rows, Index columns)
      : call_(call),
        unit_(unit),
        block_(block),
        table_bytes_(round_up(call.options.longest_q + call.options.longest_k + 2 * TILE, TILE) *
                     Index{sizeof(Index)}),
        tables_(unit.group * Formulas::TABLES * table_bytes_),
        frames_(unit.group),
        survey_(unit, block, frames_.data(), rows, call.options.longest_k),
        kept_scores_(Formulas::KEEPS_SCORES ? rows : 0, columns) {}

  void start_unit() override {
    point_at_tensors();
    find_extents();
    const View& ids = unit_.layout.sequence_ids;
    for (Index member = 0; member < unit_.group; member++) {
      Frame& frame = frames_[member];
      frame.tensors = tensors_;
      frame.scanner = &scanner_;
      frame.floats = call_.program->floats;
      frame.integers = call_.program->integers;
      frame.batch = ids ? ids.integer(unit_.sequence) : 0;
      frame.head = unit_.kv_head * unit_.group + member;
      frame.tables = tables_.data() + member * Formulas::TABLES * table_bytes_;
      frame.table_bytes = table_bytes_;
      for (int axis = 0; axis < AXES; axis++) frame.first[axis] = extents_[axis].begin;
      along<Formulas::tabulate_head>(HEAD, frame);
      along<Formulas::tabulate_query>(QUERY, frame);
      along<Formulas::tabulate_key>(KEY, frame);
      along<Formulas::tabulate_diagonal>(DIAGONAL, frame);
    }
  }

  Range start_block(Range band) override { return survey_.start_block(band); }
  Range trimmed(Range keys) override { return survey_.trimmed(keys); }
  bool has_fault(Index r, const Real* bias) const override { return survey_.has_fault(r, bias); }
  void hide(Index r, Real* scores) const override { survey_.hide(r, scores); }

  void modify(Index r, JetRow scores) override {
    if constexpr (Formulas::KEEPS_SCORES) {
      kept_scores_.reshape(block_.rows(), block_.columns());
      const JetRow kept = kept_scores_.row(r);
      for (Index i = 0, end = block_.columns(); i < end; i += LANES) kept.set(i, scores.at(i));
    }
    along_row<Formulas::modify>(r, {scores, {}, nullptr, 0});
  }

  void pull_back(Index r, JetRow d_scores, const Real* weights) override {
    const JetRow scores = Formulas::KEEPS_SCORES ? kept_scores_.row(r) : JetRow{};
    along_row<Formulas::pull_back>(r, {scores, d_scores, weights, 0});
    Formulas::scatter_query(Place(survey_.frame_of(block_.row(r)), block_.row(r).query, 0));
  }

  void finish_unit() override {
    for (Index member = 0; member < unit_.group; member++) {
      along<Formulas::scatter_key>(KEY, frames_[member]);
      along<Formulas::scatter_diagonal>(DIAGONAL, frames_[member]);
    }
  }

 private:
  void point_at_tensors() {
    const ProgramCall& given = *call_.program;
    for (int i = 0; i < Formulas::TENSORS; i++) {
      for (int s = 0; s <= GRADIENT; s++) {
        const Operand* x = s == GRADIENT ? given.gradients[i] : given.captured[s][i];
        if (x) tensors_[i][s].point(*x, unit_.start_of(*x), call_.schedule.batch_axes);
      }
    }
  }

  // Formulas run on whole tiles, so the tables cover those.
  void find_extents() {
    const Index queries = unit_.q_tokens.size();
    Range keys = {unit_.band(0).begin, unit_.band(queries - 1).end};
    keys = keys.empty() ? Range{} : Range{keys.begin / TILE * TILE, round_up(keys.end, TILE)};
    extents_[HEAD] = {0, 1};
    extents_[QUERY] = {0, queries};
    extents_[KEY] = keys;
    extents_[DIAGONAL] = {keys.begin - queries, keys.end};
  }

  // A diagonal is evaluated at query 0.
  template <void (*FORMULA)(const Place&)>
  ALWAYS_INLINE void along(Axis axis, const Frame& frame) const {
    const Range extent = extents_[axis];
    Place at(frame, 0, 0);
    for (Index position = extent.begin; position < extent.end; position += WIDTH) {
      if (axis == QUERY) {
        at.query = position, at.queries = counting_from(position);
      } else {
        at.move_to(position);
      }
      FORMULA(at);
    }
  }

  template <void (*FORMULA)(const Place&, const Pairs&)>
  ALWAYS_INLINE void along_row(Index r, Pairs pairs) const {
    const Row row = block_.row(r);
    Place at(survey_.frame_of(row), row.query, 0);
    for (const Run run : block_.runs()) {
      const Range keys = run.padded();
      for (at.move_to(keys.begin); at.key < keys.end; at.advance()) {
        pairs.column = run.column(at.key);
        FORMULA(at, pairs);
      }
    }
  }

  const Call& call_;
  const Unit& unit_;
  const Block& block_;
  const Index table_bytes_;
  Buffer<char> tables_;
  Buffer<Frame> frames_;
  Survey<Formulas> survey_;
  JetMatrix kept_scores_;  // as they were before `modify`
  Captured tensors_[max(Formulas::TENSORS, 1)][GRADIENT + 1];
  BoxScanner scanner_;
  Range extents_[AXES];
};

}  // namespace program

// The generated source defines this.
extern "C" __attribute__((visibility("default"))) MakeProgram make_program;
