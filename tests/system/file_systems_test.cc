// Saving and locking on Lustre and NFS, as file_systems.cc imitates them.
#include "runtime/io/file.h"
#include "tests/support/jobs.h"

namespace moiety::test {
namespace {

using testing::HasSubstr;

class CommandFileSystems : public JobTest {
 protected:
  // Returns what the file system said.
  std::string save_on(const std::string& system, const Words& settings, int ranks = 0) const {
    const auto build = std::filesystem::read_symlink("/proc/self/exe").parent_path();
    const Outcome outcome =
        run(system, settings, ranks,
            {"LD_PRELOAD=" + (build / "libfile_systems.so").string(), "FILE_SYSTEM=" + system});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.err;
  }

  // Holds the lock of "run", as a file server does for a host that it has not yet given up.
  void lock_for(const std::string& holder) {
    make_folder(folder / "run");
    held.emplace(folder.write("run/lock", holder), OutputFile::Mode::kOpenOrCreate);
    ASSERT_EQ(held->try_lock(0), OutputFile::Lock::kTaken);
  }

  std::optional<OutputFile> held;
};

TEST_F(CommandFileSystems, LustreStripesLargeFilesUnlessTheirLayoutIsWideAlready) {
  const Words large{"model.experts.width=10000", "train.steps=1",
                    "train.global_batch=1"};  // 33 MiB
  EXPECT_EQ(save_on("lustre", large), "lustre.lov of an empty folder: 2 stripes in pool ''\n");
  EXPECT_THAT(save_on("lustre-pool", large), HasSubstr("2 stripes in pool 'flash'"));
  EXPECT_EQ(save_on("lustre-wide", large), "");
  EXPECT_EQ(save_on("lustre-progressive", large), "");
  expect_same_bits("lustre", "lustre-wide");
}

TEST_F(CommandFileSystems, OnlyNfsThatGrantsNoLockIsWrittenThrough) {
  const std::string said = save_on("nfs-no-locks", {}, 2);
  for (const char* part : {"model", "means", "variances"}) {
    EXPECT_THAT(said, HasSubstr(concat(part, ".safetensors was written through")));
  }
  EXPECT_EQ(save_on("nfs", {}, 2), "");
  EXPECT_EQ(save_on("no-locks", {}), "");
  expect_same_bits("nfs-no-locks", "nfs");
}

TEST_F(CommandFileSystems, AnotherHostsLockIsWaitedForUntilItsLeaseEnds) {
  lock_for("process 7 on elsewhere");
  Process job(Words{"sh", "-c", "exec \"$@\" >log", "sh"} + moiety_on(0) +
                  Words{"train", "run.txtpb", "output=run"},
              folder);
  wait_until([&] {
    return std::filesystem::exists(folder / "log") &&
           folder.read("log").find("Waiting up to 120 s") != std::string::npos;
  });
  held.reset();
  EXPECT_EQ(job.wait().status, 0);
  EXPECT_EQ(metrics("run").size(), 8U);
}

TEST_F(CommandFileSystems, ALockThatNeverEndsIsTakenOnlyFromTheSameJobsEarlierStart) {
  lock_for("process 7 on elsewhere, Slurm job 12, restart 1");
  const auto start = [&](const std::string& job, const std::string& restarts) {
    return Process(moiety_on(0) + Words{"train", "run.txtpb", "output=run", "parallel.timeout_s=1"},
                   folder, {"SLURM_JOB_ID=" + job, "SLURM_RESTART_COUNT=" + restarts});
  };
  Process other_job = start("1", "2");
  Process same_start = start("12", "1");
  for (Process* job : {&other_job, &same_start}) {
    expect_one_error(job->wait(), 2,
                     "process 7 on elsewhere.*If that host is down, remove run/lock");
  }
  EXPECT_EQ(start("12", "2").wait().status, 0);
  EXPECT_THAT(folder.read("run/lock"), testing::EndsWith("Slurm job 12, restart 2"));
}

}  // namespace
}  // namespace moiety::test
