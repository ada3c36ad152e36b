#include "launcher/tokenizer/tokenize_tool.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "absl/strings/ascii.h"
#include "runtime/base/error.h"
#include "runtime/io/descriptor.h"

namespace moiety {
namespace {

// A child's standard stream. Unlike a pipe, it never fills.
Descriptor memory_file() {
  const int number = memfd_create("moiety", MFD_CLOEXEC);
  if (number < 0) fail("cannot make a file in memory for moiety-tokenize");
  return Descriptor(number);
}

std::string contents_of(const Descriptor& file) {
  return concat(std::ifstream(file.path()).rdbuf());
}

std::string tool_path() {
  const auto programs = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  for (const char* folder : {"python/tokenize/bin", ""}) {  // in a build, or installed
    const std::filesystem::path own = programs / folder / "moiety-tokenize";
    if (std::filesystem::exists(own)) return own;
  }
  return "moiety-tokenize";
}

// Returns the wait status.
int run_tool(const std::string& tokenizer, const std::array<Descriptor, 3>& streams) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int stream = 0; stream < 3; ++stream) {
    posix_spawn_file_actions_adddup2(&actions, streams[stream].number(), stream);
  }
  std::array<std::string, 3> words{tool_path(), "--query", "--tokenizer=" + tokenizer};
  std::array<char*, 4> argv{words[0].data(), words[1].data(), words[2].data(), nullptr};
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    refuse("this model's tokenizer needs moiety-tokenize, which cannot be run (",
           std::generic_category().message(error), "). In moiety's source folder, run ",
           "`tools/moiety-tokenize --help` or `pip install tools/tokenize`. ",
           "generate --prompt-ids does without it");
  }
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return status;
}

}  // namespace

nlohmann::json ask_tokenize_tool(const std::string& tokenizer, const nlohmann::json& request) {
  const std::array<Descriptor, 3> streams{memory_file(), memory_file(), memory_file()};
  const auto& [input, output, errors] = streams;
  std::ofstream(input.path()) << request.dump(-1, ' ', false,
                                              nlohmann::json::error_handler_t::replace);
  const int status = run_tool(tokenizer, streams);
  const std::string complaint(absl::StripAsciiWhitespace(contents_of(errors)));
  if (WIFEXITED(status) && WEXITSTATUS(status) == 2) refuse(complaint);
  nlohmann::json reply = nlohmann::json::parse(contents_of(output), nullptr, false);
  if (status != 0 || !reply.is_object()) fail("moiety-tokenize failed: ", complaint);
  return reply;
}

}  // namespace moiety
