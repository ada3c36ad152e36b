#include "tests/support/jobs.h"

namespace moiety::test {
namespace {

using CommandUrgentStop = JobTest;

// Under ThreadSanitizer this shows that the save reads nothing that the step writes.
TEST_F(CommandUrgentStop, TheSaveRunsBesideTheStep) {
  const Words settings{"train.global_batch=16", "train.micro_batch=2", "memory.resident_share=0.5"};
  const size_t step = terminate_two_ranks("run", moiety_on(2), settings).stopped;
  train("unbroken", settings + Words{concat("train.steps=", step), "optimizer.schedule_steps=50"},
        2);
  expect_same_bits("run", "unbroken");
}

}  // namespace
}  // namespace moiety::test
