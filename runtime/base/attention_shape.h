#pragma once

#include "runtime/base/portable.h"

namespace moiety {

// A row of `qkv` holds all query heads, then the key heads, then the value heads.
struct Heads {
  int64_t queries = 0;
  int64_t keys = 0;  // each serves queries / keys consecutive query heads
  int64_t size = 0;

  int64_t query_width() const { return queries * size; }
  int64_t key_width() const { return keys * size; }
  int64_t width() const { return query_width() + 2 * key_width(); }
};

// Some queries, and the keys that they attend to.
struct Span {
  Range queries;
  Range keys;
};

}  // namespace moiety
