#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// Values that are moved together, by kernels whose lanes choose their own columns.
template <class Stored>
struct alignas(16) EightValues {
  Stored values[8];

  static MOIETY_SHARED EightValues at(const Stored* first) {
    return *reinterpret_cast<const EightValues*>(first);
  }
  MOIETY_SHARED void store(Stored* first) const { *reinterpret_cast<EightValues*>(first) = *this; }
};

}  // namespace moiety::kernels
