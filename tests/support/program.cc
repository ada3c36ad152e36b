#include "tests/support/program.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

namespace moiety::test {
namespace {

std::vector<char*> pointers_to(Words& words) {
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

// This process has started MPI, and its child must not take itself for part of that job.
Words inherited_environment() {
  Words variables{"OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
                  "OMPI_MCA_odls_base_sigkill_timeout=0"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string variable = *entry;
    const bool of_job = variable.starts_with("OMPI_") || variable.starts_with("ORTE_") ||
                        (variable.starts_with("PMIX_") && !variable.starts_with("PMIX_MCA_"));
    if (!of_job) variables.push_back(variable);
  }
  return variables;
}

}  // namespace

int Outcome::error_messages() const {
  std::istringstream lines(err);
  int count = 0;
  for (std::string line; std::getline(lines, line);) count += line.starts_with("moiety: ") ? 1 : 0;
  return count;
}

Process::Process(const Words& command, const TempFolder& folder, const Words& environment) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, 1, (logs_ / "out").c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&actions, 2, (logs_ / "err").c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addchdir_np(&actions, folder.path().c_str());
  Words words = command;
  Words variables = environment + inherited_environment();  // the first of a name counts
  const int error = posix_spawnp(&id_, words[0].c_str(), &actions, nullptr,
                                 pointers_to(words).data(), pointers_to(variables).data());
  posix_spawn_file_actions_destroy(&actions);
  require(error == 0, "cannot start ", words[0]);
}

Outcome Process::wait() {
  int status = 0;
  waitpid(id_, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), logs_.read("out"),
          logs_.read("err")};
}

Words moiety_on(int ranks) {
  // In the portable folder, this process's own file may be the C library's loader.
  const char* packaged = std::getenv("MOIETY_PROGRAM");
  const std::string program =
      packaged != nullptr
          ? std::filesystem::path(packaged)
          : std::filesystem::read_symlink("/proc/self/exe").parent_path() / "moiety";
  if (ranks == 0) return {program};
  return {"mpirun", "--oversubscribe",     "--mca", "pml", "ob1",
          "-np",    std::to_string(ranks), program};
}

CommandTest::CommandTest() {
  const auto sums = [](int first, int count) {
    std::string text;
    for (int i = first; i < first + count; ++i)
      text += concat(i % 7, " + ", i % 3, " = ", i % 7 + i % 3, "\n");
    return text;
  };
  folder.write("train.txt", sums(0, 400));
  folder.write("held_out.txt", sums(5, 12));
  folder.write("run.txtpb", R"(
    device: CPU
    model { width: 24 layers: 2 attention { heads: 2 kv_heads: 1 } experts { count: 6 width: 16 } }
    data { train { path: "train.txt" } validation { path: "held_out.txt" } sequence_length: 20 }
    train { steps: 8 global_batch: 7 }
    optimizer { learning_rate: 0.01 }
    loss { balance: 0.01 importance: 0.01 diversity: 0.1 router_diversity: 0.1 z: 0.001 }
    parallel { threads: 1 }
  )");
}

std::vector<nlohmann::json> CommandTest::train(const std::string& output, const Words& overrides,
                                               int ranks) const {
  const Outcome outcome =
      moiety(Words{"train", "run.txtpb", "output=" + output} + overrides, ranks);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return folder.read_json_lines(output + "/metrics.jsonl");
}

}  // namespace moiety::test
