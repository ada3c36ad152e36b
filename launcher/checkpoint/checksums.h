// CRC-32s of a file's blocks. A CRC is linear, so ranks that each write scattered parts of a block
// can combine theirs, and the result does not depend on who wrote what.
#pragma once

#include <vector>

#include "launcher/config/manifest.pb.h"
#include "runtime/base/error.h"
#include "runtime/base/portable.h"
#include "runtime/io/file.h"

namespace moiety {

// A checkpoint whose bytes are not those that were written.
class DamagedCheckpoint : public InputError {
 public:
  DamagedCheckpoint(const std::filesystem::path& file, const std::string& how)
      : InputError(concat(file.string(), " is damaged: ", how)) {}
};

uint32_t crc32_of(std::string_view bytes);

// The checksums of a file of this size, before any bytes are added.
checkpoint::File blank_checksums(const std::string& name, int64_t bytes);

// The exclusive or, over all writers, of what they added is the file's checksums.
void add_to_checksums(int64_t offset, std::string_view bytes, checkpoint::File& file);

// Maps a checkpoint's file. One that is missing is damage; one that may not be read is not.
MappedFile map_checkpoint_file(const std::filesystem::path& path);

// Checks the blocks that a reader needs, each once.
class FileChecker {
 public:
  FileChecker(const std::filesystem::path& folder, const checkpoint::File& expected);

  void check(Range bytes);
  void check_safetensors_header();

 private:
  const checkpoint::File& expected_;
  MappedFile file_;
  std::vector<bool> checked_;
};

}  // namespace moiety
