#pragma once

#include "runtime/autograd/tape.h"

namespace moiety {

// The time in which a pass uses one unit of parameters. Its mirror image goes on the tape, so
// backward holds the unit over the same ops. Each fetches one unit ahead.
class UnitLease {
 public:
  UnitLease(Tape& tape, const ParameterStore& store, int unit);
  ~UnitLease();
  UnitLease(const UnitLease&) = delete;
  UnitLease& operator=(const UnitLease&) = delete;

 private:
  Tape& tape_;
  const ParameterStore& store_;
  int unit_;
};

}  // namespace moiety
