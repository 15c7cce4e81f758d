// What a pass asks of score_mod and mask_mod. Each program is a small library of its own, which
// implements this in program_stage.h. Rows count from the start of the block.
#pragma once

#include "block.h"

class Program {
 public:
  virtual ~Program() = default;

  virtual void start_unit() = 0;
  // Given the keys that the window leaves to the block, which are not none. Returns those that
  // mask_mod may show, from the first to the last.
  virtual Range start_block(Range band) = 0;
  // From the first to the last of these keys, all in one tile, that mask_mod shows to some row.
  virtual Range trimmed(Range keys) = 0;

  // Whether a pair that is not hidden rests on a bad index or divisor. `bias` may be null.
  virtual bool has_fault(Index r, const Real* bias) const = 0;
  virtual void modify(Index r, JetRow scores) = 0;
  // Sets the scores that mask_mod hides to -inf.
  virtual void hide(Index r, Real* scores) const = 0;
  // Takes a row's cotangents back through `modify`, and adds to the captured tensors' gradients.
  virtual void pull_back(Index r, JetRow d_scores, const Real* weights) = 0;

  // Only now are those gradients complete.
  virtual void finish_unit() = 0;
};

struct ProgramFault {};

// One thread's instance of the call's program, if it has one.
class OwnProgram {
 public:
  OwnProgram(const Call& call, const Unit& unit, const Block& block, Index rows, Index columns)
      : program_(call.program ? call.program->make(call, unit, block, rows, columns) : nullptr) {}
  OwnProgram(const OwnProgram&) = delete;
  OwnProgram& operator=(const OwnProgram&) = delete;
  ~OwnProgram() { delete program_; }

  Program* get() const { return program_; }

 private:
  Program* const program_;
};
