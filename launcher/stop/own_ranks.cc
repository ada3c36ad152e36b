#include "launcher/stop/own_ranks.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <utility>

#include "launcher/stop/stop_signals.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

constexpr const char* kOutputVariable = "MOIETY_RANKS_WRITE_TO";

int or_fail(int result, const char* action) {
  if (result < 0) fail("cannot ", action, ": ", std::generic_category().message(errno));
  return result;
}

// In the portable folder, this process's own file may be the C library's loader.
std::string own_program() {
  const char* packaged = std::getenv("MOIETY_PROGRAM");
  return packaged != nullptr ? packaged : std::filesystem::read_symlink("/proc/self/exe").string();
}

// In the child. A session of its own keeps the terminal's signals from mpirun.
[[noreturn]] void become_mpirun(std::vector<std::string> words, int out, int err) {
  setenv(kOutputVariable, isatty(STDOUT_FILENO) == 1 ? "terminal" : "file", 1);
  setenv("OMPI_MCA_orte_execute_quiet", "1", 0);  // it would add ten lines to each error of ours
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGINT);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(out, STDOUT_FILENO);
  dup2(err, STDERR_FILENO);
  // Slurm and systemd signal every process, and mpirun would then kill its ranks as they save.
  sigset_t kept_away;
  sigemptyset(&kept_away);
  sigaddset(&kept_away, SIGTERM);
  sigaddset(&kept_away, SIGHUP);
  sigprocmask(SIG_SETMASK, &kept_away, nullptr);
  std::signal(SIGINT, SIG_DFL);
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  execvp(pointers[0], pointers.data());
  std::cerr << "moiety: --ranks cannot start mpirun: " << std::generic_category().message(errno)
            << "\n";
  _exit(1);
}

class Supervisor {
 public:
  explicit Supervisor(const std::vector<std::string>& mpirun) {
    sigset_t watched;
    sigemptyset(&watched);
    for (const int number : stop_signals()) sigaddset(&watched, number);
    sigaddset(&watched, SIGTSTP);
    sigprocmask(SIG_BLOCK, &watched, nullptr);
    std::array<int, 2> out{}, err{};
    or_fail(pipe2(out.data(), O_CLOEXEC), "make a pipe");
    or_fail(pipe2(err.data(), O_CLOEXEC), "make a pipe");
    inputs_ = {{{out[0], POLLIN, 0},
                {err[0], POLLIN, 0},
                {or_fail(signalfd(-1, &watched, SFD_CLOEXEC), "watch for signals"), POLLIN, 0}}};
    mpirun_ = or_fail(fork(), "start mpirun");
    if (mpirun_ == 0) become_mpirun(mpirun, out[1], err[1]);
    close(out[1]);
    close(err[1]);
  }

  int wait() {
    auto& [out, err, signals] = inputs_;
    while (out.fd >= 0 || err.fd >= 0) {
      if (poll(inputs_.data(), inputs_.size(), -1) < 0) continue;
      if (!relay(out, std::cout).empty()) started_ = true;
      if (relay(err, std::cerr).find("moiety: ") != std::string::npos) explained_ = true;
      signalfd_siginfo received{};
      if (signals.revents != 0 && read(signals.fd, &received, sizeof received) > 0) {
        pass_on(static_cast<int>(received.ssi_signo));
      }
    }
    int status = 0;
    waitpid(mpirun_, &status, 0);
    return conclude(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
  }

 private:
  // It reads on when `to` has been closed, or mpirun would end the job.
  static std::string relay(pollfd& from, std::ostream& to) {
    if (from.revents == 0) return "";
    std::string text(1 << 16, '\0');
    text.resize(std::max<ssize_t>(read(from.fd, text.data(), text.size()), 0));
    if (text.empty()) close(std::exchange(from.fd, -1));
    to << text << std::flush;
    return text;
  }

  // mpirun hands SIGUSR1, SIGUSR2, SIGTSTP and SIGCONT to its ranks.
  void pass_on(int number) {
    if (number == SIGTSTP) {
      kill(mpirun_, SIGTSTP);
      raise(SIGSTOP);
      kill(mpirun_, SIGCONT);
    } else if (started_ && !cancelled_) {
      kill(mpirun_, heed_stop_signal(number) ? SIGUSR2 : SIGUSR1);
    } else if (!std::exchange(cancelled_, true)) {
      kill(mpirun_, SIGINT);  // the ranks may not be there yet, and have taken no step
    }
  }

  int conclude(int status) const {
    if (cancelled_) {
      std::cout << "stopped before the first step, since a signal asked for it" << std::endl;
      return 0;
    }
    if (status == 0 || explained_) return status == 0 || status == 2 ? status : 1;
    if (status > 128) fail("a rank was ended by signal ", status - 128);
    fail("mpirun ended with status ", status, ". Set OMPI_MCA_orte_execute_quiet=0 to see why");
  }

  std::array<pollfd, 3> inputs_{};
  pid_t mpirun_ = 0;
  bool started_ = false;  // the ranks print once they all catch signals, and before any step
  bool cancelled_ = false;
  bool explained_ = false;
};

}  // namespace

int run_own_ranks(int ranks, const std::vector<std::string>& arguments) {
  std::vector<std::string> words{"mpirun", "--allow-run-as-root", "--oversubscribe"};
  words.insert(words.end(), {"--bind-to", "none", "--host", concat("localhost:", ranks)});
  words.insert(words.end(), {"-np", concat(ranks), own_program()});
  words.insert(words.end(), arguments.begin(), arguments.end());
  return Supervisor(words).wait();
}

std::optional<bool> own_ranks_write_to_terminal() {
  const char* output = std::getenv(kOutputVariable);
  if (output == nullptr) return std::nullopt;
  return std::string_view(output) == "terminal";
}

}  // namespace moiety
