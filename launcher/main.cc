#include <algorithm>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <optional>

#include "absl/strings/str_format.h"
#include "launcher/commands/command.h"
#include "launcher/stop/own_ranks.h"
#include "launcher/stop/stop_signals.h"
#include "parallel/comm/launch.h"
#include "parallel/comm/watchdog.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

// Empty in a build folder.
std::string installed_files() {
  std::error_code unknown;
  const auto programs = std::filesystem::read_symlink("/proc/self/exe", unknown).parent_path();
  const auto example = programs / MOIETY_SHARED_FILES / "examples/quickstart.txtpb";
  if (!std::filesystem::exists(example, unknown)) return "";
  return concat("\nThe manual is in ", (programs / MOIETY_MANUAL).lexically_normal().string(),
                ". To try a small model:\n  moiety train ", example.lexically_normal(), "\n");
}

std::string overview(const std::vector<Command>& commands) {
  std::string text =
      "moiety trains Mixture-of-Experts models. Run it alone, or under mpirun or srun.\n\n";
  for (const Command& command : commands) {
    absl::StrAppendFormat(&text, "  %s\n      %s\n", usage_of(command), command.summary);
  }
  return text + "\nmoiety COMMAND --help says more, and moiety --version prints the version.\n" +
         installed_files();
}

// Any exception but an AgreedFailure ends here, on whichever thread it was thrown.
[[noreturn]] void end_all_ranks() {
  try {
    if (const auto error = std::current_exception()) std::rethrow_exception(error);
  } catch (const std::exception& error) {
    Watchdog::end_job(message_of(error), exit_status_of(error));
  }
  Watchdog::end_job("an internal error ended the program", 1);
}

// For `moiety train`. A faulty command line is refused later, as any other is.
int ranks_to_start(const std::vector<std::string>& words) {
  if (started_by_mpi_launcher()) return 1;
  const Command& train = *std::ranges::find(all_commands(), words.front(), &Command::name);
  try {
    return ranks_asked_for(Arguments(words, train.operands.size(), train.options)).value_or(1);
  } catch (const InputError&) {
    return 1;
  }
}

void run(World& world, const std::vector<std::string>& words) {
  const std::vector<Command>& commands = all_commands();
  const std::string name = words.empty() ? "" : words.front();
  const auto command = std::ranges::find(commands, name, &Command::name);
  std::string answer;
  std::unique_ptr<Arguments> arguments;
  world.together("reading the command line", [&] {
    if (name == "--help" || name == "-h" || name == "help") {
      answer = overview(commands);
    } else if (name == "--version") {
      answer = "moiety " MOIETY_VERSION "\n";
    } else if (command == commands.end()) {
      refuse(words.empty() ? "no command" : "unknown command " + name, "\n\n", overview(commands));
    } else {
      arguments = std::make_unique<Arguments>(words, command->operands.size(), command->options);
      if (arguments->has("help")) answer = help_for(*command);
      if (answer.empty() && !arguments->complete()) refuse("usage: ", usage_of(*command));
    }
  });
  if (answer.empty()) {
    command->run(world, *arguments);
  } else if (world.leads()) {
    std::cout << answer;
  }
}

}  // namespace
}  // namespace moiety

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): see end_all_ranks
  std::set_terminate(moiety::end_all_ranks);
  std::signal(SIGXFSZ, SIG_IGN);  // the write then fails, and its error names the file
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (!words.empty() && words.front() == "train") {
    std::signal(SIGPIPE, SIG_IGN);  // training outlives whoever reads its output
    if (const int ranks = moiety::ranks_to_start(words); ranks > 1) {
      moiety::refuse_separate_copies();
      return moiety::run_own_ranks(ranks, words);
    }
    // Starting MPI can take a large job a minute, and a request to stop must not kill it meanwhile.
    moiety::catch_stop_signals();
  }
  std::optional<moiety::MpiSession> session;
  if (moiety::needs_mpi()) {
    session.emplace();
  } else {
    moiety::refuse_separate_copies();
  }
  moiety::World world;
  try {
    moiety::run(world, words);
  } catch (const moiety::AgreedFailure& failure) {
    if (world.leads()) std::cerr << moiety::concat("moiety: ", failure.what(), "\n");
    return failure.exit_status();
  }
  return 0;
}
