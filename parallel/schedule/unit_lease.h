#pragma once

#include "runtime/autograd/tape.h"

namespace moiety {

// The time in which a pass uses one unit of parameters, like FSDP's unshard and reshard hooks. It
// puts the same hooks on the tape in reverse, for backward. Both directions prefetch one unit
// ahead.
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
