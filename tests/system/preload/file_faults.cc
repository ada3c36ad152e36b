// Preloaded into the program, this makes its own file operations go wrong from the
// FILE_FAULT_CALL-th on. Each sync and rename counts, and every 32nd write. FILE_FAULT is
//   kill: the process is killed      fail: that one call fails
//   slow: each call takes 50 ms      hang: that one call never returns, on the last rank
//   lose: every write to means.safetensors claims success, and writes zeros
#include <dlfcn.h>
#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <thread>

namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "0" : value;
}

bool fails_now() {
  static std::atomic<int> calls = 0;
  const int late = ++calls - std::stoi(variable("FILE_FAULT_CALL"));
  const std::string kind = variable("FILE_FAULT");
  if (kind == "slow" && late >= 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  if (late != 0) return false;
  if (kind == "kill") std::raise(SIGKILL);
  if (kind == "hang" && std::stoi(variable("OMPI_COMM_WORLD_RANK")) + 1 ==
                            std::stoi(variable("OMPI_COMM_WORLD_SIZE"))) {
    std::this_thread::sleep_for(std::chrono::hours(1));
  }
  errno = EIO;
  return kind == "fail";
}

template <class Result, class... Arguments>
Result call_real(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// Labels give these the C library's names without redeclaring its functions.
int faulty_fsync(int file) asm("fsync");
int faulty_rename(const char* from, const char* to) asm("rename");
ssize_t faulty_pwrite(int file, const void* bytes, size_t count, off_t offset) asm("pwrite");

int faulty_fsync(int file) { return fails_now() ? -1 : call_real<int>("fsync", file); }

int faulty_rename(const char* from, const char* to) {
  return fails_now() ? -1 : call_real<int>("rename", from, to);
}

ssize_t faulty_pwrite(int file, const void* bytes, size_t count, off_t offset) {
  static std::atomic<int> writes = 0;
  if (variable("FILE_FAULT") == "lose" &&
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file)).stem() == "means") {
    return call_real<ssize_t>("pwrite", file, std::string(count, 0).data(), count, offset);
  }
  if (++writes % 32 == 0 && fails_now()) return -1;
  return call_real<ssize_t>("pwrite", file, bytes, count, offset);
}
