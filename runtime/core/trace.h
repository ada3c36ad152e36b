// A timeline's intervals, for people to read.
#pragma once

#include "runtime/core/timeline.h"

namespace moiety {

struct NamedTime {
  std::string name;
  int64_t calls = 0;
  double seconds = 0;  // without the intervals inside, so that no time counts twice
};

// Longest first.
std::vector<NamedTime> time_by_name(const std::vector<TimedInterval>& intervals, StreamRole role);
std::string time_table(const std::vector<NamedTime>& times);

// JSON in the Trace Event Format, which Perfetto and chrome://tracing open.
std::string chrome_trace(const std::vector<TimedInterval>& intervals, int rank);

}  // namespace moiety
