#pragma once

#include <algorithm>

#include "launcher/data/token_source.h"
#include "tests/fuzz/fuzz.h"

// Reads all of a source, and checks that a part of it agrees with the whole.
inline void exercise(const moiety::TokenSource& source) {
  using moiety::require;
  require(source.size() > 0, "an empty source was accepted");
  std::vector<int64_t> all(source.size());
  source.fetch(0, all);
  const moiety::Range part{source.size() / 2, source.size()};
  std::vector<int64_t> some(part.size());
  source.fetch(part.begin, some);
  require(std::equal(some.begin(), some.end(), all.begin() + part.begin), "two reads differ");
  int64_t least = part.begin;
  for (const int64_t start : source.document_starts(part)) {
    require(least <= start && start < part.end, "a document starts out of place");
    least = start + 1;
  }
  std::vector<int32_t> tokens(source.size());
  source.read(0, tokens, 1000);
}
