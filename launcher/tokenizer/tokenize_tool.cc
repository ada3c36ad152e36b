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

namespace moiety {
namespace {

// A child's standard stream. Unlike a pipe, it never fills.
class MemoryFile {
 public:
  MemoryFile() : descriptor_(memfd_create("moiety", MFD_CLOEXEC)) {
    if (descriptor_ < 0) fail("cannot make a file in memory for moiety-tokenize");
  }
  ~MemoryFile() { close(descriptor_); }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;

  int descriptor() const { return descriptor_; }
  void write(const std::string& text) const { std::ofstream(path()) << text; }
  std::string read() const { return concat(std::ifstream(path()).rdbuf()); }

 private:
  std::string path() const { return concat("/proc/self/fd/", descriptor_); }

  int descriptor_;
};

std::string tool_path() {
  const auto programs = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  for (const char* folder : {"python/tokenize/bin", ""}) {  // in a build, or installed
    const std::filesystem::path own = programs / folder / "moiety-tokenize";
    if (std::filesystem::exists(own)) return own;
  }
  return "moiety-tokenize";
}

// Returns the wait status.
int run_tool(const std::string& tokenizer, const std::array<MemoryFile, 3>& streams) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int stream = 0; stream < 3; ++stream) {
    posix_spawn_file_actions_adddup2(&actions, streams[stream].descriptor(), stream);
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
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

}  // namespace

nlohmann::json ask_tokenize_tool(const std::string& tokenizer, const nlohmann::json& request) {
  const std::array<MemoryFile, 3> streams;
  const auto& [input, output, errors] = streams;
  input.write(request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  const int status = run_tool(tokenizer, streams);
  const std::string complaint(absl::StripAsciiWhitespace(errors.read()));
  if (WIFEXITED(status) && WEXITSTATUS(status) == 2) refuse(complaint);
  nlohmann::json reply = nlohmann::json::parse(output.read(), nullptr, false);
  if (status != 0 || !reply.is_object()) fail("moiety-tokenize failed: ", complaint);
  return reply;
}

}  // namespace moiety
