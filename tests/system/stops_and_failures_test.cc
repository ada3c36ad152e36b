#include <mpi.h>

#include <csignal>

#include "tests/support/jobs.h"

namespace moiety::test {
namespace {

using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;

using CommandStop = JobTest;

TEST_F(CommandStop, AnySignalAtAnyOneRankEvenTwiceSavesOneStepOnAll) {
  size_t step = 0;
  for (const auto& [number, rank] : {std::pair{SIGUSR1, 2}, {SIGTERM, 0}, {SIGINT, 1}}) {
    Process job = start_long_run("run", moiety_on(3));
    wait_for_step("run", static_cast<int64_t>(step) + 2);
    const pid_t process = process_of_rank(job, rank);
    kill(process, number);
    kill(process, number);
    step = expect_stopped(job.wait(), "run", "a signal");
  }
  train("unbroken", {concat("train.steps=", step), "optimizer.schedule_steps=50"}, 3);
  expect_same_bits("run", "unbroken");
}

TEST_F(CommandStop, AnUrgentStopLeavesNoStageOfAPipelineWaiting) {
  size_t step = 0;
  for (int trial = 0; trial < 4; ++trial) {
    Process job =
        start_long_run("run", moiety_on(2), {"parallel.pipeline=2", "parallel.timeout_s=20"});
    wait_for_step("run", static_cast<int64_t>(step) + 2);
    kill(process_of_rank(job, trial % 2), SIGTERM);
    step = expect_stopped(job.wait(), "run", "a signal");
  }
}

TEST_F(CommandStop, SignallingMpirunAgainDoesNotCutASlowSaveShort) {
  Process job = start_long_run("run", moiety_on(2), {}, file_fault("slow", 1));
  wait_for_step("run", 2);
  kill(job.id(), SIGUSR1);
  wait_until([&] { return !checkpoints("run").empty(); });
  kill(job.id(), SIGUSR1);
  expect_stopped(job.wait(), "run", "a signal");
}

TEST_F(CommandStop, ItStopsBeforeATimeLimitOrTheSlurmJobsEnd) {
  const Words limit{"train.time_limit_s=1000", "train.time_margin_s=999"};
  expect_stopped(start_long_run("limit", moiety_on(2), limit).wait(), "limit",
                 "train.time_limit_s");
  const Words end{concat("SLURM_JOB_END_TIME=", std::time(nullptr) + 50)};
  expect_stopped(start_long_run("slurm", moiety_on(0), {"train.time_margin_s=49"}, end).wait(),
                 "slurm", "the Slurm job");
  run("roomy", {"train.time_limit_s=1000"}, 0, end);
  EXPECT_EQ(folder.read("roomy/status"), "finished\n");
}

TEST_F(CommandStop, ALockKeepsASecondJobOutAndDiesWithTheFirst) {
  Process first = start_long_run("run", moiety_on(0), {"checkpoint.every=2"});
  wait_for_step("run", 5);
  kill(first.id(), SIGSTOP);
  expect_one_error(run("run"), 2, concat("locked by another job \\(process ", first.id()));
  kill(first.id(), SIGKILL);
  first.wait();
  EXPECT_THAT(run("run").out, HasSubstr("resuming after step"));
}

class CommandFailure : public JobTest {
 protected:
  Outcome signal_rank(int rank, int number, const Words& environment = {}) const {
    const std::string output = concat("run-", rank, "-", number);
    Process job = start_long_run(output, moiety_on(3), {"parallel.timeout_s=3"}, environment);
    wait_for_step(output, 2);
    kill(process_of_rank(job, rank), number);
    return job.wait();
  }
};

TEST_F(CommandFailure, AFrozenRankIsNamedWithTheCollective) {
  for (const int rank : {0, 1}) {
    expect_one_error(signal_rank(rank, SIGSTOP), 1,
                     concat("moiety: [a-z' ]+ did not finish within parallel.timeout_s \\(3 s\\): "
                            "rank ",
                            rank, " on [^ ]+ did not arrive \\(dead, frozen"));
  }
}

TEST_F(CommandFailure, AFrozenRankIsNamedOnEveryAxis) {
  const Words axes{"parallel.timeout_s=3", "parallel.pipeline=2", "parallel.context=2",
                   "parallel.shard_weights=true"};
  Process job = start_long_run("run", moiety_on(4), axes);
  wait_for_step("run", 2);
  kill(process_of_rank(job, 3), SIGSTOP);  // which shares no group with rank 0
  expect_one_error(job.wait(), 1, "rank 3 on [^ ]+ did not arrive \\(dead, frozen");
}

TEST_F(CommandFailure, ADeadRankIsNamedWithTheCollective) {
  // With its usual second of grace, which the other tests take away.
  const Outcome outcome = signal_rank(1, SIGKILL, {"OMPI_MCA_odls_base_sigkill_timeout=1"});
  EXPECT_NE(outcome.status, 0);
#if OMPI_MAJOR_VERSION >= 5  // which gives no grace, and so only mpirun itself can name the rank
  EXPECT_THAT(outcome.err, HasSubstr("rank 1 with PID"));
#else
  EXPECT_THAT(outcome.err, testing::ContainsRegex("waiting in [a-z' ]+: rank 1 on [^ ]+ did not"));
#endif
}

TEST_F(CommandFailure, ARankThatIsStuckOnAFileIsNamed) {
  expect_one_error(run("run", {"parallel.timeout_s=2"}, 2, file_fault("hang", 2)), 1,
                   "saving a checkpoint did not finish.*rank 1 on .* did not arrive \\(alive");
}

TEST_F(CommandFailure, TooLittleMemoryOnAllRanksIsRefusedOnceWithWhatToChange) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "sanitizers cannot run with a limit on address space";
#endif
  const Words command{"prlimit", "--as=2000000000"};
  const Words large{"train",
                    "run.txtpb",
                    "output=run",
                    "model.width=16384",
                    "model.attention.head_size=2",
                    "model.experts.width=1",
                    "train.global_batch=6000",
                    "train.micro_batch=2000"};
  const Words job = command + moiety_on(3) + large;
  expect_one_error(Process(job + Words{"memory.host_budget_gib=6"}, folder).wait(), 2,
                   "does not fit.*with train.micro_batch unset");
  expect_one_error(Process(job + Words{"memory.host_budget_gib=1000"}, folder).wait(), 2,
                   "cannot take [0-9.]+ GiB.*memory.budget_gib");
}

TEST_F(CommandFailure, AFullDiskEndsTheJobAndLeavesEarlierCheckpointsWhole) {
  const Words mount{"unshare", "--map-root-user", "--mount", "sh", "-c",
                    // NOLINTNEXTLINE(bugprone-suspicious-missing-comma): one script
                    "mkdir -p disk && mount -t tmpfs -o size=1000k tmpfs disk || exit 77; \"$@\"; "
                    "status=$?; cp -r disk/run .; exit $status",
                    "sh"};
  if (Process(mount + Words{"mkdir", "disk/run"}, folder).wait().status != 0) {
    GTEST_SKIP() << "this machine allows no private mount";
  }
  const Words command{"train", "run.txtpb", "output=disk/run", "checkpoint.every=2"};
  // The save goes on in the background, so the log may be the first to find the disk full.
  expect_one_error(
      Process(mount + moiety_on(2) + command, folder).wait(), 1,
      "(saving step 6 failed: cannot write .*|metrics.jsonl): No space left on device");
  EXPECT_THAT(checkpoints("run"), ElementsAre("step-00000002", "step-00000004"));
  train("run", {}, 2);
  train("unbroken", {}, 2);
  expect_same_bits("run", "unbroken");
}

TEST_F(CommandFailure, StepsThatAreNotFiniteAreSkippedAndThenEndTheRunUnsaved) {
  const Words settings{"checkpoint.every=1", "checkpoint.keep=1", "optimizer.schedule=CONSTANT"};
  train("run", settings + Words{"train.steps=2"});
  const Outcome outcome = run("run", settings + Words{"optimizer.learning_rate=1e30"}, 2);
  expect_one_error(outcome, 1, "not finite in 3 steps in a row");
  EXPECT_THAT(outcome.out, HasSubstr("skipped step 4"));
  const std::vector<json> log = metrics("run");
  ASSERT_EQ(log.size(), 6U);
  EXPECT_TRUE(!log[2].contains("skipped") && log[3].contains("skipped"));
  EXPECT_THAT(checkpoints("run"), ElementsAre("step-00000002"));
  EXPECT_LT(train("run", settings).back()["loss"], log[0]["loss"]);
}

TEST_F(CommandFailure, ARunThatCannotLearnIsRefused) {
  expect_one_error(run("run", {"optimizer.min_learning_rate=0.1"}), 2, "is above");
  const Words unseen{"model.image.fusion=NATIVE", "model.image.size=8",
                     "optimizer.groups.0.match=image", "optimizer.groups.1.match=*",
                     "optimizer.groups.1.frozen=true"};
  expect_one_error(run("run", unseen, 2), 2, "nothing can learn from step 1: its gradient is 0");
  train("run", unseen + Words{"train.allow_idle_steps=true"});
  expect_one_error(run("weightless", {"loss.tasks.language=0"}), 2, "no target");
}

TEST_F(CommandFailure, AValidationFileWhoseNameIsNotUtf8IsLogged) {
  folder.write("caf\xe9.txt", folder.read("held_out.txt"));
  const json last = train("run", {"data.validation.1.path=caf\xe9.txt"}).back();
  EXPECT_EQ(last.at("validation_loss/caf\uFFFD.txt"), last.at("validation_loss/held_out.txt"));
}

TEST_F(CommandFailure, SeparateRankZerosAreRefusedButALoneProcessInAJobRuns) {
  const Words job{"SLURM_JOB_ID=7", "SLURM_NTASKS=4"};
  expect_one_error(run("run", {}, 0, job + Words{"SLURM_STEP_NUM_TASKS=4", "SLURM_PROCID=0"}), 2,
                   "4 tasks were started.*srun --mpi=pmix");
  EXPECT_FALSE(std::filesystem::exists(folder / "run"));
  const Outcome alone = run("run", {}, 0, job);
  EXPECT_EQ(alone.status, 0);
  EXPECT_THAT(alone.out, HasSubstr("this is one rank"));
}

}  // namespace
}  // namespace moiety::test
