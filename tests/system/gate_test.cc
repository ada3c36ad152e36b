#include "tests/support/jobs.h"

namespace moiety::test {
namespace {

using CommandGate = JobTest;

TEST_F(CommandGate, ARunThatBeganWithShutGatesIsNotRecordedAsOpenOnAResume) {
  const Words gated{"model.image.fusion=GATED", "model.image.size=8"};
  train("fresh", gated + Words{"train.steps=1"});
  EXPECT_THAT(folder.read("fresh/config.txtpb"), testing::HasSubstr("initial_gate: 1\n"));
  train("shut", gated + Words{"train.steps=1", "model.cross_attention.initial_gate=0"});
  train("shut", gated + Words{"train.steps=2"});
  EXPECT_THAT(folder.read("shut/config.txtpb"), testing::HasSubstr("initial_gate: 0\n"));
}

}  // namespace
}  // namespace moiety::test
