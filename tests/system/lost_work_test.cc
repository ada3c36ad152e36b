// Whatever ends a job, its finished steps stay.
#include <csignal>
#include <fstream>

#include "launcher/checkpoint/hold.h"
#include "tests/support/jobs.h"

namespace moiety::test {
namespace {

namespace fs = std::filesystem;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class CommandKeepsWork : public JobTest {
 protected:
  // Goes on for a step, and compares with a run that was never disturbed.
  void expect_resumes(const std::string& output, size_t step, const Words& settings = {},
                      int ranks = 0) const {
    const Words all =
        settings + Words{concat("train.steps=", step + 1), "optimizer.schedule_steps=50"};
    const Outcome outcome = run(output, all, ranks);
    EXPECT_THAT(outcome.out, HasSubstr(concat("resuming after step ", step, " "))) << outcome.err;
    EXPECT_THAT(outcome.out, Not(HasSubstr("lost")));
    train(output + "-unbroken", all, ranks);
    expect_same_bits(output, output + "-unbroken");
  }

  static Words through_shell(const std::string& script) { return {"bash", "-c", script, "bash"}; }

  // Hundreds of micro-batches, so that a signal finds a step under way.
  const Words long_steps{"train.global_batch=600", "train.micro_batch=2"};
};

TEST_F(CommandKeepsWork, SigtermSavesTheLastFinishedStepAndLeavesTheOneUnderWay) {
  const Words plain{"parallel.rebalance_every=1"};
  const Words staged{"precision=BF16",
                     "memory.resident_share=0.5",
                     "optimizer.groups.name=thawed",
                     "optimizer.groups.match=layers.*.experts",
                     "train.stages.0.steps=1",
                     "train.stages.0.frozen=thawed",
                     "train.stages.1.steps=50"};
  for (const auto& [output, settings] : {std::pair{"plain", plain}, {"staged", staged}}) {
    const auto [finished, stopped] =
        terminate_two_ranks(output, moiety_on(2), long_steps + settings);
    EXPECT_EQ(stopped, finished);
    expect_resumes(output, finished, long_steps + settings, 2);
  }
}

TEST_F(CommandKeepsWork, AnEvaluationThatIsCutShortIsMadeUpFor) {
  folder.write("endless.txt", std::string(1 << 27, 'a'));
  const Words settings{"train.eval_every=1", "train.micro_batch=2", "diagnostics.every=1"};
  Process job = start_long_run(
      "run", moiety_on(0),
      settings + Words{"data.validation.path=endless.txt", "profile.skip=0", "profile.steps=1"});
  wait_until([&] { return fs::exists(folder / "run/profile/rank-0.txt"); });
  kill(job.id(), SIGHUP);
  EXPECT_THAT(job.wait().out, HasSubstr("stopped after step 1,"));
  expect_resumes("run", 1, settings);
  EXPECT_EQ(folder.read("run/diagnostics.jsonl"), folder.read("run-unbroken/diagnostics.jsonl"));
  EXPECT_EQ(metrics("run")[0].at("validation_loss"), metrics("run-unbroken")[0]["validation_loss"]);
}

TEST_F(CommandKeepsWork, CtrlCOnceOrTwiceSavesRanksThatItStartedItself) {
  size_t step = 0;
  for (const int presses : {1, 2}) {
    Process job =
        start_long_run("run", Words{"setsid"} + moiety_on(0), long_steps + Words{"--ranks=2"});
    wait_for_step("run", static_cast<int64_t>(step) + 1);
    for (int press = 0; press < presses; ++press) {
      kill(-job.id(), SIGINT);  // a terminal signals the whole group
      wait_until([&] { return job.errors_so_far().find("Ctrl-C again") != std::string::npos; });
    }
    const Outcome outcome = job.wait();
    EXPECT_THAT(outcome.out, HasSubstr("on 2 ranks"));
    EXPECT_THAT(outcome.out, Not(HasSubstr("kill -USR1")));
    step = expect_stopped(outcome, "run", "a signal");
  }
  expect_resumes("run", step, long_steps, 2);
}

TEST_F(CommandKeepsWork, OwnRanksFinishASlowSaveThoughEveryProcessIsTerminated) {
  Process job = start_long_run("run", moiety_on(0), {"--ranks=2"}, file_fault("slow", 1));
  wait_for_step("run", 2);
  pid_t mpirun = 0;
  std::ifstream(concat("/proc/", job.id(), "/task/", job.id(), "/children")) >> mpirun;
  ASSERT_GT(mpirun, 0);
  for (const pid_t process : {mpirun, job.id()}) kill(process, SIGTERM);
  expect_stopped(job.wait(), "run", "a signal");
}

TEST_F(CommandKeepsWork, AFolderThatIsRenamedDuringASaveGetsAllOfIt) {
  Process job = start_long_run("run", moiety_on(2), {"checkpoint.every=1", "train.eval_every=0"},
                               file_fault("slow", 1));
  wait_for_step("run", 3);
  wait_until([&] {
    const std::string first = checkpoints("run").front();
    return first.starts_with("partial-") && !first.starts_with("partial-old") &&
           fs::exists(folder / ("run/checkpoints/" + first + "/model.safetensors"));
  });
  fs::rename(folder / "run", folder / "renamed");
  wait_for_step("renamed", std::ssize(metrics("renamed")) + 2);
  kill(job.id(), SIGUSR1);
  expect_stopped(job.wait(), "renamed", "a signal");
  EXPECT_FALSE(fs::exists(folder / "run"));
}

TEST_F(CommandKeepsWork, OwnRanksGiveOneErrorWithItsStatus) {
  const Outcome outcome = run("run", {"--ranks", "2", "model.widht=3"});
  expect_one_error(outcome, 2, "widht");
  EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1);
  expect_one_error(run("run", {"--ranks", "0"}), 2, "--ranks needs a whole number from 1");
  expect_one_error(run("run", {"--ranks", "3"}, 2), 2, "the launcher started 2");
  expect_one_error(run("run", {"--ranks", "2"}, 0, {"PATH=/nowhere"}), 1, "cannot start mpirun");
}

TEST_F(CommandKeepsWork, AClosedPipeOrAHangUpUnderNohupChangesNothing) {
  for (const std::string ranks : {"1", "2"}) {
    const Words command{"train",          "run.txtpb",          "output=" + ranks,
                        "train.steps=60", "train.eval_every=1", "--ranks=" + ranks};
    const Words piped = through_shell("set -o pipefail; \"$@\" | head -1") + moiety_on(0);
    EXPECT_EQ(Process(piped + command, folder).wait().status, 0);
    EXPECT_EQ(folder.read(ranks + "/status"), "finished\n");
  }
  Process job = start_long_run("run", Words{"nohup"} + moiety_on(0));
  wait_for_step("run", 2);
  kill(job.id(), SIGHUP);
  wait_for_step("run", std::ssize(metrics("run")) + 20);
  kill(job.id(), SIGUSR1);
  expect_stopped(job.wait(), "run", "a signal");
}

TEST_F(CommandKeepsWork, BadDataFoundLateOrAFailedEvaluationSavesFirst) {
  std::vector<uint16_t> ids(2'000'000, 7);
  const auto write_ids = [&](const char* name) {
    folder.write(name, std::string(reinterpret_cast<const char*>(ids.data()), ids.size() * 2));
  };
  ids[1'400'010] = 999;
  write_ids("late.bin");
  const Words late{"data.train.path=late.bin", "data.train.type=UINT16", "data.shuffle=false",
                   "model.vocabulary=257",     "model.layers=1",         "model.width=8",
                   "data.sequence_length=100", "train.global_batch=3500"};
  expect_one_error(run("late", late, 2), 2, "late.bin.*999.*Step 4 is saved in late/checkpoints");
  EXPECT_THAT(checkpoints("late"), ElementsAre("step-00000004"));

  const Words shapes(late.begin() + 3, late.end() - 1);
  const Words unseen{"data.validation.path=late.bin", "data.validation.type=UINT16",
                     "train.micro_batch=2000"};
  expect_one_error(run("run", shapes + unseen, 2), 2, "late.bin.*999.*Step 8 is saved");
  EXPECT_EQ(train("run", shapes, 2).back().at("validation_loss"),
            train("unbroken", shapes, 2).back()["validation_loss"]);
  expect_same_bits("run", "unbroken");
  EXPECT_EQ(folder.read("run/best"), "checkpoints/step-00000008\n");
  EXPECT_THAT(run("run", shapes).out, HasSubstr("nothing to do"));
}

TEST_F(CommandKeepsWork, AFailedLogWriteSavesFirst) {
  const Words tiny{"model.width=8", "model.layers=1", "model.experts.width=2"};
  const Outcome outcome =
      start_long_run("run", Words{"prlimit", "--fsize=40000"} + moiety_on(0), tiny).wait();
  expect_one_error(outcome, 1, "(metrics.jsonl|tfevents.*): File too large. Step [0-9]+ is saved");
  expect_resumes("run", std::stoul(checkpoints("run").back().substr(5)), tiny);
}

TEST_F(CommandKeepsWork, InterimCheckpointsBoundWhatAKillCostsAndTheLossIsSaid) {
  Process job =
      start_long_run("run", moiety_on(0), {"checkpoint.time_share=1", "train.eval_every=0"});
  wait_until([&] { return fs::exists(folder / "run/.checkpointed"); });
  wait_for_step("run", std::ssize(metrics("run")) + 3);
  kill(job.id(), SIGKILL);
  job.wait();
  const auto reached = std::ranges::count(folder.read("run/metrics.jsonl"), '\n');
  const Outcome outcome = run("run", {concat("train.steps=", reached + 1)});
  EXPECT_THAT(outcome.out, ContainsRegex(concat(
                               "[0-9]+ steps? w[a-z]+ lost. The last job reached step ", reached)));
  EXPECT_THAT(checkpoints("run"), ElementsAre(testing::EndsWith(concat(reached + 1))));
}

TEST_F(CommandKeepsWork, TheBestCheckpointStaysAndEveryCommandTakesIt) {
  folder.write("unlike.txt", "9 + 8 = 17\n8 - 9 = x\n9 + 9 = 18\n7 + 8 = 15\n");
  const Words settings{"data.validation.path=unlike.txt", "train.eval_every=2", "checkpoint.keep=1",
                       "optimizer.schedule=CONSTANT", "checkpoint.every=25"};
  train("run", settings + Words{"train.steps=50"}, 2);
  nlohmann::json best;
  for (const nlohmann::json& line : train("run", settings + Words{"train.steps=100"})) {
    if (!line.contains("validation_loss")) continue;
    if (best.is_null() || line["validation_loss"] < best["validation_loss"]) best = line;
  }
  ASSERT_LT(best["step"], 50);
  ASSERT_THAT(checkpoints("run"),
              ElementsAre(testing::EndsWith(concat(best["step"])), "step-00000100"));
  const std::string checkpoint = "run/checkpoints/" + checkpoints("run").front();
  fs::copy(folder / checkpoint, folder / "elsewhere");
  for (const std::string& source : Words{"run/best", checkpoint, checkpoint + "/", "elsewhere"}) {
    const auto figures = nlohmann::json::parse(moiety({"eval", source}, 2).out);
    EXPECT_EQ(figures["step"], best["step"]);
    EXPECT_NEAR(figures["validation_loss"], best["validation_loss"], 1e-6);
  }
  EXPECT_EQ(moiety({"generate", checkpoint, "--prompt", "1"}).status, 0);
  EXPECT_THAT(moiety({"export", "run/best", "hf"}).out,
              HasSubstr(concat("step ", best["step"], " ")));
  EXPECT_THAT(moiety({"report", checkpoint}).out, HasSubstr("run/report.html"));
  EXPECT_THAT(run("branch", {"checkpoint.branch_from=run/best", "train.steps=51"}).out,
              HasSubstr(concat("branching after step ", best["step"], " ")));
  expect_one_error(moiety({"export", "run", "older", "checkpoint.branch_from=" + checkpoint}), 2,
                   "branch_from is for train");

  EXPECT_THAT(run("run", {"train.steps=101", "checkpoint.keep=1"}).out,
              HasSubstr("the validation data have changed"));
  EXPECT_THAT(checkpoints("run"), ElementsAre(fs::path(checkpoint).filename(), "step-00000101"));
  EXPECT_EQ(folder.read("run/best"), "checkpoints/step-00000101\n");
}

TEST_F(CommandKeepsWork, ACheckpointThatIsBeingReadIsNotPruned) {
  Process job = start_long_run("run", moiety_on(0),
                               {"checkpoint.every=1", "checkpoint.keep=1", "train.eval_every=0"});
  wait_for_step("run", 10);
  for (int reader = 0; reader < 3; ++reader) EXPECT_EQ(moiety({"eval", "run"}).err, "");
  std::optional<CheckpointHold> hold(folder / "run");
  const fs::path held = hold->checkpoint();
  wait_for_step("run", std::ssize(metrics("run")) + 10);
  EXPECT_TRUE(fs::exists(held));
  hold.reset();
  wait_until([&] { return !fs::exists(held); });
  kill(job.id(), SIGUSR1);
  expect_stopped(job.wait(), "run", "a signal");
}

TEST_F(CommandKeepsWork, NothingIsPrunedForACheckpointThatDoesNotReadBack) {
  const Words settings{"checkpoint.keep=1", "checkpoint.keep_best=false"};
  train("run", settings + Words{"train.steps=4"});
  expect_one_error(run("run", settings, 0, file_fault("lose", 0)), 1, "fail their checksum");
  EXPECT_THAT(checkpoints("run"), testing::Contains("step-00000004"));
  EXPECT_THAT(run("run", settings).out, HasSubstr("resuming after step 4"));
}

TEST_F(CommandKeepsWork, AJobFollowsItsFolderAndLeavesItsSuccessorAlone) {
  const Words settings{"checkpoint.keep=1", "train.eval_every=0"};
  for (const std::string fate : {"renamed", "removed"}) {
    Process job = start_long_run("run", moiety_on(2), settings);
    wait_for_step("run", 5);
    fs::rename(folder / "run", folder / fate);
    if (fate == "removed") fs::remove_all(folder / fate);
    train("run", {"model.width=32"});
    const std::string before = folder.read("run/metrics.jsonl") + folder.read("run/status");
    kill(job.id(), SIGUSR1);
    const Outcome outcome = job.wait();
    EXPECT_THAT(checkpoints("run"), ElementsAre("step-00000008"));
    EXPECT_EQ(folder.read("run/metrics.jsonl") + folder.read("run/status"), before);
    fs::remove_all(folder / "run");
    if (fate == "renamed") {
      expect_stopped(outcome, fate, "a signal");
      continue;
    }
    expect_one_error(outcome, 1, "run was removed or replaced.*is saved in .*run-rescued-");
    const size_t start = outcome.err.find("saved in ") + 9;
    const std::string refuge = outcome.err.substr(start, outcome.err.find("/checkpoints") - start);
    EXPECT_EQ(moiety({"eval", refuge}).status, 0);
  }
}

}  // namespace
}  // namespace moiety::test
