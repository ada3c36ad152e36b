#include "launcher/media/disk_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <system_error>

#include "runtime/base/error.h"

namespace moiety {

// Without O_NONBLOCK, a pipe would wait for its writer.
DiskFile::DiskFile(std::string path)
    : path_(std::move(path)), file_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (file_.number() < 0) report_errno();
}

void DiskFile::report_errno() const {
  const int error = errno;
  const std::string message =
      concat("cannot read ", path_, ": ", std::generic_category().message(error));
  for (const int lasting : {ENOENT, ENOTDIR, EACCES, ELOOP, ENAMETOOLONG}) {
    if (error == lasting) refuse(message);
  }
  fail(message);
}

int64_t DiskFile::size() const {
  struct stat status{};
  if (fstat(file_.number(), &status) != 0) report_errno();
  if (!S_ISREG(status.st_mode)) refuse("cannot read ", path_, ": it is not a regular file");
  return status.st_size;
}

std::string DiskFile::read() const {
  std::string bytes(size(), '\0');
  for (int64_t done = 0; done < std::ssize(bytes);) {
    const int64_t count =
        TEMP_FAILURE_RETRY(pread(file_.number(), &bytes[done], bytes.size() - done, done));
    if (count < 0) report_errno();
    if (count == 0) fail(path_, " changed while it was being read");
    done += count;
  }
  return bytes;
}

}  // namespace moiety
