#include "parallel/comm/launch.h"

#include <mpi.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

int number_in(const char* variable) {
  int number = 0;
  const char* value = std::getenv(variable);
  return value != nullptr && absl::SimpleAtoi(value, &number) ? number : 0;
}

// Whether a shell from `srun --pty` started this process. An srun in that shell passes
// SLURM_PTY_PORT on to its tasks too, but they have no terminal.
bool started_in_interactive_task() {
  const int task = number_in("SLURM_TASK_PID");
  std::error_code unknown;
  const auto input = std::filesystem::read_symlink(concat("/proc/", task, "/fd/0"), unknown);
  return is_set("SLURM_PTY_PORT") && task != getpid() && input.parent_path() == "/dev/pts";
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

bool started_by_mpi_launcher() {
  return is_set("PMIX_RANK") || is_set("PMI_RANK") || is_set("OMPI_COMM_WORLD_RANK") ||
         is_set("PALS_RANKID");  // all that Slurm 22.05 sets for Cray's MPI
}

bool needs_mpi() {
#ifdef OPEN_MPI
  return started_by_mpi_launcher();
#else
  return true;  // other MPIs have launchers that we may not recognise
#endif
}

bool runs_alone_in_larger_job() {
  return !started_by_mpi_launcher() && number_in("SLURM_NTASKS") > 1;
}

void refuse_separate_copies() {
  const auto check = [](const char* variable, const char* own_number, const char* remedy) {
    const int tasks = number_in(variable);
    if (tasks <= 1) return;
    if (number_in(own_number) > 0) {
      sleep(1);  // the first task gives the message, and must not be killed before it has
      _exit(2);
    }
    refuse(tasks, " tasks were started (", variable,
           "), but MPI does not join them: each would run alone as rank 0. ", remedy);
  };
  const char* use_own_mpirun = "Use the mpirun of the MPI that moiety was built with";
  check("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", use_own_mpirun);
  // Neither mpirun nor a shell from `srun --pty` speaks for the step that it was started in.
  if (!is_set("OMPI_COMM_WORLD_SIZE") && !started_in_interactive_task()) {
    check("SLURM_STEP_NUM_TASKS", "SLURM_PROCID",
          "Use srun --mpi=pmix (or the plugin that your MPI needs), or mpirun");
  }
  check("PMI_SIZE", "PMI_RANK", use_own_mpirun);
}

}  // namespace moiety
