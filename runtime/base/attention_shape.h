#pragma once

#include "runtime/base/portable.h"

namespace moiety {

// Where some heads lie in a row: `count` runs of `size` columns, which start `stride` apart.
struct HeadColumns {
  int64_t first = 0;
  int64_t count = 0;
  int64_t size = 0;
  int64_t stride = size;

  int64_t start_of(int64_t head) const { return first + head * stride; }
  int64_t end() const { return start_of(count - 1) + size; }
};

// A packed QKV row holds all query heads, then the key heads, then the value heads.
struct Heads {
  int64_t queries = 0;
  int64_t keys = 0;  // each serves queries / keys consecutive query heads
  int64_t size = 0;  // of a query or key head
  int64_t value_size = size;

  bool operator==(const Heads&) const = default;

  int64_t query_width() const { return queries * size; }
  int64_t key_width() const { return keys * size; }
  int64_t kv_width() const { return keys * (size + value_size); }
  int64_t width() const { return query_width() + kv_width(); }
  int64_t output_width() const { return queries * value_size; }

  HeadColumns query_columns() const { return {0, queries, size}; }
  // The query heads that share a key head, as one.
  HeadColumns group_columns() const { return {0, keys, queries / keys * size}; }
  HeadColumns key_columns() const { return {query_width(), keys, size}; }
  HeadColumns value_columns() const { return {query_width() + key_width(), keys, value_size}; }
};

// The rows of some queries, and the rows of the keys that they attend to.
struct Span {
  Range queries;
  Range keys;
};

}  // namespace moiety
