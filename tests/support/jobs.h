// Watching and disturbing a job that a test has started.
#pragma once

#include "tests/support/program.h"

namespace moiety::test {

// The process of one rank, among the children of mpirun.
pid_t process_of_rank(const Process& mpirun, int rank);

// Makes the program's `call`th write, sync or rename go wrong. See
// tests/system/preload/file_faults.cc.
Words file_fault(const std::string& kind, int call);

void flip_bit(const std::string& path, int64_t offset);

class JobTest : public CommandTest {
 protected:
  // A run that would go on for minutes, with a schedule that does not depend on its length.
  Process start_long_run(const std::string& output, const Words& launch,
                         const Words& overrides = {}, const Words& environment = {}) const;
  // Fails after a minute.
  void wait_until(const std::function<bool()>& holds) const;
  void wait_for_step(const std::string& output, int64_t step) const;

  Outcome run(const std::string& output, const Words& overrides = {}, int ranks = 0,
              const Words& environment = {}) const {
    return moiety(Words{"train", "run.txtpb", "output=" + output} + overrides, ranks, environment);
  }
  std::vector<nlohmann::json> metrics(const std::string& output) const {
    return folder.read_json_lines(output + "/metrics.jsonl");
  }
  // The names in the run's checkpoints folder, in order.
  Words checkpoints(const std::string& output) const;
  // In the newest checkpoint's tensors, and in every step's losses.
  void expect_same_bits(const std::string& output, const std::string& expected) const;
  // Sends both ranks SIGTERM once a step is done.
  struct Termination {
    size_t finished, stopped;  // the last step at the signal, and at the end
  };
  Termination terminate_two_ranks(const std::string& output, const Words& launch,
                                  const Words& overrides) const;
  // Returns the step.
  size_t expect_stopped(const Outcome& outcome, const std::string& output,
                        const std::string& cause) const;
  static void expect_one_error(const Outcome& outcome, int status, const std::string& pattern);
};

}  // namespace moiety::test
