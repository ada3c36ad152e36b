#include "launcher/checkpoint/checksums.h"

#include <libdeflate.h>
#include <zlib.h>

namespace moiety {

uint32_t crc32_of(std::string_view bytes) {
  return libdeflate_crc32(0, bytes.data(), bytes.size());
}

checkpoint::File blank_checksums(const std::string& name, int64_t bytes) {
  checkpoint::File file;
  file.set_name(name);
  file.set_bytes(bytes);
  file.set_block_bytes(8 << 20);
  for (int64_t first = 0; first < bytes; first += file.block_bytes()) file.add_block_crc32(0);
  return file;
}

void add_to_checksums(int64_t offset, std::string_view bytes, checkpoint::File& file) {
  while (!bytes.empty()) {
    const int64_t block = offset / file.block_bytes();
    const int64_t block_end = smaller((block + 1) * file.block_bytes(), file.bytes());
    require(offset < block_end, "a write goes past the end of ", file.name());
    const std::string_view part = bytes.substr(0, block_end - offset);
    offset += std::ssize(part);
    bytes.remove_prefix(part.size());
    file.mutable_block_crc32()->at(static_cast<int>(block)) ^=
        crc32_combine(crc32_of(part), 0, block_end - offset);
  }
}

MappedFile map_checkpoint_file(const std::filesystem::path& path) {
  const auto missing = [](const std::filesystem::path& name) {
    std::error_code error;
    return !std::filesystem::exists(name, error) && !error;
  };
  if (missing(path.parent_path())) {
    refuse(path.parent_path().string(),
           " is not there. If a running job has just replaced it by a newer one, try again");
  }
  if (missing(path)) throw DamagedCheckpoint(path, "it is missing");
  return MappedFile(path);
}

FileChecker::FileChecker(const std::filesystem::path& folder, const checkpoint::File& expected)
    : expected_(expected),
      file_(map_checkpoint_file(folder / expected.name())),
      checked_(expected.block_crc32_size()) {
  if (std::ssize(file_.bytes()) != expected.bytes()) {
    throw DamagedCheckpoint(file_.path(), concat("it has ", file_.bytes().size(),
                                                 " bytes instead of ", expected.bytes()));
  }
  if (expected.block_bytes() <= 0 ||
      expected.block_crc32_size() != (expected.bytes() - 1) / expected.block_bytes() + 1) {
    throw DamagedCheckpoint(file_.path(), "the manifest's checksums do not cover it");
  }
}

void FileChecker::check(Range bytes) {
  const int64_t size = expected_.block_bytes();
  const int64_t end = smaller(bytes.end, expected_.bytes());
  for (int64_t block = bytes.begin / size; block * size < end; ++block) {
    if (checked_[block]) continue;
    const std::string_view contents = file_.bytes().substr(block * size, size);
    if (crc32_of(contents) != expected_.block_crc32(static_cast<int>(block))) {
      throw DamagedCheckpoint(file_.path(), concat("the ", contents.size(), " bytes at offset ",
                                                   block * size, " fail their checksum"));
    }
    checked_[block] = true;
  }
}

void FileChecker::check_safetensors_header() {
  uint32_t length = 0;  // the low half of a number that the format keeps below 10^8
  constexpr int64_t kLengthBytes = 8;
  check({0, kLengthBytes});
  file_.bytes().copy(reinterpret_cast<char*>(&length), sizeof length);
  check({0, kLengthBytes + length});
}

}  // namespace moiety
