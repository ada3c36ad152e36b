#include "tests/support/jobs.h"

#include <algorithm>
#include <csignal>
#include <fstream>
#include <thread>

#include "launcher/checkpoint/checkpoint.h"
#include "launcher/config/run_folder.h"

namespace moiety::test {

pid_t process_of_rank(const Process& mpirun, int rank) {
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    std::ifstream status(entry.path() / "status");
    std::string line;
    while (std::getline(status, line) && !line.starts_with("PPid:")) {
    }
    if (line != concat("PPid:\t", mpirun.id())) continue;
    std::ifstream environment(entry.path() / "environ");
    while (std::getline(environment, line, '\0')) {
      if (line == concat("OMPI_COMM_WORLD_RANK=", rank)) return std::stoi(entry.path().filename());
    }
  }
  fail("mpirun has no rank ", rank);
}

Words file_fault(const std::string& kind, int call) {
  const auto build = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  return {concat("LD_PRELOAD=", (build / "libfile_faults.so").string()), "FILE_FAULT=" + kind,
          concat("FILE_FAULT_CALL=", call), "ASAN_OPTIONS=detect_leaks=0:verify_asan_link_order=0"};
}

void flip_bit(const std::string& path, int64_t offset) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(offset).get();
  require(file.seekp(offset).put(static_cast<char>(byte ^ 1)).good(), "cannot change ", path);
}

Process JobTest::start_long_run(const std::string& output, const Words& launch,
                                const Words& overrides, const Words& environment) const {
  return {launch +
              Words{"train", "run.txtpb", "output=" + output, "train.steps=1000000",
                    "optimizer.schedule_steps=50", "train.time_limit_s=100"} +
              overrides,
          folder, environment};
}

void JobTest::wait_until(const std::function<bool()>& holds) const {
  for (int attempt = 0; !holds(); ++attempt) {
    require(attempt < 6000, "the job in ", folder.path().string(), " did not get that far");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

void JobTest::wait_for_step(const std::string& output, int64_t step) const {
  const std::string name = output + "/metrics.jsonl";
  wait_until([&] {
    return std::filesystem::exists(folder / name) &&
           std::ranges::count(folder.read(name), '\n') >= step;
  });
}

Words JobTest::checkpoints(const std::string& output) const {
  Words names;
  std::error_code none;
  for (const auto& entry :
       std::filesystem::directory_iterator(folder / (output + "/checkpoints"), none)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

void JobTest::expect_same_bits(const std::string& output, const std::string& expected) const {
  for (const char* part : {kWeights, "means", "variances"}) {
    const auto bytes = [&](const std::string& name) {
      return folder.read(RunFolder(folder / name).newest_checkpoint() / file_name_of(part));
    };
    EXPECT_TRUE(bytes(output) == bytes(expected)) << output << ": " << file_name_of(part);
  }
  const auto losses = [&](const std::string& name) {
    nlohmann::json all;
    for (const nlohmann::json& line : metrics(name)) {
      all.push_back({line.at("step"), line.at("loss"), line.at("grad_norm"),
                     line.at("learning_rate"), line.at("expert_tokens")});
    }
    return all.dump();
  };
  EXPECT_EQ(losses(output), losses(expected));
}

JobTest::Termination JobTest::terminate_two_ranks(const std::string& output, const Words& launch,
                                                  const Words& overrides) const {
  Process job = start_long_run(output, launch, overrides);
  wait_for_step(output, 1);
  for (const int rank : {0, 1}) kill(process_of_rank(job, rank), SIGTERM);
  const auto finished = std::ranges::count(folder.read(output + "/metrics.jsonl"), '\n');
  const Outcome outcome = job.wait();
  EXPECT_THAT(outcome.out, testing::HasSubstr("to save and stop, run `kill -USR1 "));
  return {static_cast<size_t>(finished), expect_stopped(outcome, output, "a signal")};
}

size_t JobTest::expect_stopped(const Outcome& outcome, const std::string& output,
                               const std::string& cause) const {
  const size_t step = metrics(output).size();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out,
              testing::HasSubstr(concat("stopped after step ", step, ", since ", cause)));
  EXPECT_THAT(checkpoints(output),
              testing::Contains(testing::MatchesRegex(concat("step-0*", step))));
  EXPECT_EQ(folder.read(output + "/status"), "stopped\n");
  return step;
}

void JobTest::expect_one_error(const Outcome& outcome, int status, const std::string& pattern) {
  EXPECT_EQ(outcome.status, status) << outcome.err;
  EXPECT_EQ(outcome.error_messages(), 1) << outcome.err;
  EXPECT_THAT(outcome.err, testing::ContainsRegex(pattern));
}

}  // namespace moiety::test
