#pragma once

#include "google/protobuf/text_format.h"
#include "launcher/job/resolve.h"
#include "tests/support/ranks_fixture.h"

namespace moiety::test {

// The small run, with more in text format.
inline config::Run small_recipe(const std::string& text, const Settings& overrides = {}) {
  config::Run run = small_run(overrides);
  require(google::protobuf::TextFormat::MergeFromString(text, &run), "not a configuration");
  resolve(run);
  return run;
}

inline void expect_close_tensors(const Weights& actual, const Weights& expected, double tolerance) {
  EXPECT_EQ(actual.size(), expected.size());
  for (const auto& [key, values] : expected) {
    EXPECT_TRUE(all_close(actual.at(key), values, tolerance)) << key;
  }
}

}  // namespace moiety::test
