// Counts and times as people write them.
#pragma once

#include <cmath>
#include <string>

#include "absl/strings/str_format.h"

namespace moiety {

// Such as 12,554.
inline std::string with_commas(int64_t count) {
  std::string digits = std::to_string(count);
  for (auto place = std::ssize(digits) - 3; place > (count < 0 ? 1 : 0); place -= 3)
    digits.insert(place, ",");
  return digits;
}

// Such as 45 s, 12 min 5 s, 3 h 20 min or 2 d 7 h.
inline std::string readable_time(double seconds) {
  const int64_t whole = std::llround(std::ceil(seconds));
  if (whole < 60) return absl::StrFormat("%d s", whole);
  if (whole < 3600) return absl::StrFormat("%d min %d s", whole / 60, whole % 60);
  if (whole < 86400) return absl::StrFormat("%d h %d min", whole / 3600, whole / 60 % 60);
  return absl::StrFormat("%d d %d h", whole / 86400, whole / 3600 % 24);
}

}  // namespace moiety
