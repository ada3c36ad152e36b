#include "launcher/data/tar_members.h"

#include <archive.h>
#include <archive_entry.h>

#include "runtime/base/error.h"

namespace moiety {
namespace {

constexpr size_t kTarBlock = 512;

}  // namespace

bool is_tar(std::string_view bytes) {
  using std::operator""sv;
  constexpr size_t kMagicPlace = 257;
  if (bytes.size() < kTarBlock) return false;
  bytes.remove_prefix(kMagicPlace);
  return bytes.starts_with("ustar\0"sv) || bytes.starts_with("ustar  \0"sv);
}

void each_tar_member(const DataFile& file, int64_t place,
                     const std::function<bool(TarMember&)>& visit) {
  const std::string_view bytes = file.bytes.substr(place);
  const std::unique_ptr<archive, decltype(&archive_read_free)> owner(archive_read_new(),
                                                                     archive_read_free);
  archive* reader = owner.get();
  std::string last = "its start";
  const auto check = [&](int status) {
    // A warning is about a name that the locale cannot spell, and its bytes will do.
    if (status >= ARCHIVE_OK || status == ARCHIVE_WARN) return status;
    const char* cause = archive_error_string(reader);
    refuse(file.name, " is a damaged tar file, after ", last, ": ", cause != nullptr ? cause : "");
  };
  check(archive_read_support_format_tar(reader));
  check(archive_read_open_memory(reader, bytes.data(), bytes.size()));
  size_t end = 0;
  for (archive_entry* entry = nullptr;
       check(archive_read_next_header(reader, &entry)) != ARCHIVE_EOF;) {
    const char* name = archive_entry_pathname(entry);
    last = name != nullptr ? name : "";
    const auto first = static_cast<size_t>(archive_filter_bytes(reader, 0));
    end = first;
    if (archive_entry_filetype(entry) == AE_IFDIR) continue;
    if (archive_entry_filetype(entry) != AE_IFREG || archive_entry_hardlink(entry) != nullptr ||
        archive_entry_sparse_count(entry) > 0) {
      refuse(file.name, ": ", last, " is a link or a special file. Pack the shard with tar's ",
             "--dereference and --hard-dereference");
    }
    const auto size = static_cast<size_t>(archive_entry_size(entry));
    if (size > bytes.size() - first) refuse(file.name, " is cut short, in ", last);
    end += size;
    TarMember member{place + archive_read_header_position(reader), last, bytes.substr(first, size)};
    if (!visit(member)) return;
  }
  if (bytes.size() - end < kTarBlock) refuse(file.name, " is cut short, after ", last);
}

}  // namespace moiety
