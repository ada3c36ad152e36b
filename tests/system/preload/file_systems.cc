// Preloaded into the program, this makes the local disk answer as a cluster's file system does, and
// says on stderr what the program then asks of it. FILE_SYSTEM is
//   lustre: folders have no layout      lustre-pool: they have one stripe in the pool "flash"
//   lustre-wide: they have all stripes  lustre-progressive: they have a layout of several parts
//   nfs: locks work                     nfs-no-locks, no-locks: they fail, on NFS or elsewhere
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/statfs.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

std::string_view file_system() {
  const char* name = std::getenv("FILE_SYSTEM");
  return name == nullptr ? "" : name;
}

template <class Result, class... Arguments>
Result call_real(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

int fail_with(int error) {
  errno = error;
  return -1;
}

}  // namespace

// Labels give these the C library's names without redeclaring its functions.
ssize_t mock_getxattr(const char* path, const char* name, char* value, size_t size) asm("getxattr");
int mock_setxattr(const char* path, const char* name, const unsigned char* value, size_t size,
                  int flags) asm("setxattr");
int mock_statfs(const char* path, struct statfs* system) asm("statfs");
int mock_fcntl(int file, int command, void* argument) asm("fcntl");
int mock_fsync(int file) asm("fsync");

ssize_t mock_getxattr(const char* path, const char* name, char* value, size_t size) {
  if (!file_system().starts_with("lustre") || std::string_view(name) != "lustre.lov") {
    return call_real<ssize_t>("getxattr", path, name, value, size);
  }
  if (file_system() == "lustre") return fail_with(ENODATA);
  std::string layout(32, '\0');
  if (file_system() == "lustre-pool") {
    layout.replace(0, 4, "\xD0\x0B\xD3\x0B").replace(28, 1, "\1").append("flash").resize(48);
  } else if (file_system() == "lustre-wide") {
    layout.replace(0, 4, "\xD0\x0B\xD1\x0B").replace(28, 2, "\xFF\xFF");
  } else {
    layout.replace(0, 4, "\xD0\x0B\xD6\x0B").resize(192);
  }
  if (layout.size() > size) return fail_with(ERANGE);
  return static_cast<ssize_t>(layout.copy(value, size));
}

int mock_setxattr(const char* path, const char* name, const unsigned char* value, size_t size,
                  int /*flags*/) {
  const bool in_pool = size == 48;
  if (std::string_view(reinterpret_cast<const char*>(value), 4) !=
          (in_pool ? "\xD0\x0B\xD3\x0B" : "\xD0\x0B\xD1\x0B") ||
      (!in_pool && size != 32)) {
    return fail_with(EINVAL);
  }
  std::fprintf(stderr, "%s of %s folder: %d stripes in pool '%s'\n", name,
               std::filesystem::is_empty(path) ? "an empty" : "a used", value[28] + 256 * value[29],
               in_pool ? reinterpret_cast<const char*>(value) + 32 : "");
  return 0;
}

int mock_statfs(const char* path, struct statfs* system) {
  const int result = call_real<int>("statfs", path, system);
  const bool is_ours = std::string_view(path).ends_with(".safetensors");  // MPI warns of its own
  if (file_system().starts_with("nfs") && is_ours) system->f_type = NFS_SUPER_MAGIC;
  return result;
}

int mock_fcntl(int file, int command, void* argument) {
  if (command == F_OFD_SETLK && file_system().ends_with("no-locks")) return fail_with(ENOLCK);
  return call_real<int>("fcntl", file, command, argument);
}

int mock_fsync(int file) {
  if ((call_real<int>("fcntl", file, F_GETFL) & O_DSYNC) != 0) {
    const auto path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file));
    std::fprintf(stderr, "%s was written through\n", path.filename().c_str());
  }
  return call_real<int>("fsync", file);
}
