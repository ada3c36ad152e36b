#include "launcher/stop/stop_signals.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <string_view>

#include "parallel/comm/launch.h"
#include "parallel/comm/watchdog.h"

namespace moiety {
namespace {

std::atomic<bool> stop_signalled = false;
std::atomic<bool> stop_urgent = false;
std::atomic<int> interrupt_count = 0;
std::atomic<bool> answers_interrupts = true;

void answer_interrupt(bool urgent) {
  const std::string_view answer =
      urgent ? "\nsaving the last finished step\n"
             : "\nstopping: this step will be finished and saved. Ctrl-C again saves without it\n";
  const int before = errno;
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, answer.data(), answer.size());
  errno = before;
}

}  // namespace

std::vector<int> stop_signals() {
  std::vector<int> numbers{SIGUSR1, SIGUSR2, SIGTERM, SIGINT};
  struct sigaction hang_up{};
  sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) numbers.push_back(SIGHUP);
  return numbers;
}

void catch_stop_signals() {
  answers_interrupts = !started_by_mpi_launcher();
  struct sigaction action{};
  action.sa_handler = [](int number) { heed_stop_signal(number); };
  action.sa_flags = SA_RESTART;
  for (const int number : stop_signals()) sigaction(number, &action, nullptr);
}

bool heed_stop_signal(int number) {
  stop_signalled = true;
  if (number == SIGINT ? ++interrupt_count > 1 : number != SIGUSR1) stop_urgent = true;
  if (number == SIGINT && answers_interrupts) answer_interrupt(stop_urgent);
  if (number == SIGTERM) Watchdog::expect_kill();
  return stop_urgent;
}

bool stop_is_signalled() { return stop_signalled; }
bool stop_is_urgent() { return stop_urgent; }

}  // namespace moiety
