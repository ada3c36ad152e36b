#include "launcher/data/formats.h"

#include <glob.h>

#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "launcher/data/headerless.h"
#include "launcher/data/json_documents.h"
#include "launcher/data/llmc.h"
#include "launcher/data/megatron.h"
#include "launcher/data/npy.h"
#include "launcher/data/tar_members.h"
#include "launcher/data/text.h"
#include "launcher/data/web_dataset.h"
#include "runtime/core/error.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

using Path = std::filesystem::path;

bool is_there(const Path& path) {
  std::error_code unreadable;
  return std::filesystem::exists(path, unreadable);
}

std::vector<Path> matches_of(const std::string& pattern) {
  glob_t found{};
  const absl::Cleanup freer = [&] { globfree(&found); };
  if (glob(pattern.c_str(), GLOB_NOSORT | GLOB_BRACE, nullptr, &found) != 0) {
    refuse("no file matches ", pattern);
  }
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

DataFile map_data_file(const Path& path) {
  if (std::error_code unreadable; std::filesystem::is_directory(path, unreadable)) {
    refuse(path.string(), " is a folder. Name its files with a pattern: ", (path / "*").string());
  }
  const auto file = std::make_shared<MappedFile>(path);
  if (file->bytes().empty()) refuse(path.string(), " is empty");
  return {path.string(), file->bytes(), file};
}

void refuse_if_packed(const DataFile& file) {
  const auto is = [&](std::string_view magic) { return file.bytes.starts_with(magic); };
  const char* kind = is("\x1f\x8b\x08")                           ? "a gzip"
                     : is("\x28\xb5\x2f\xfd")                     ? "a zstd"
                     : is("PAR1") && file.bytes.ends_with("PAR1") ? "a Parquet"
                                                                  : nullptr;
  if (kind == nullptr) return;
  refuse(file.name, " is ", kind, " file, which training does not read. Turn it into tokens with ",
         "moiety-tokenize, or unpack it");
}

IdType id_type(config::Source::Type type) {
  const int index = type - config::Source::UINT8;
  return {1 << (index % 4), index >= 4};
}

// Null if nothing says that the file holds ids.
std::unique_ptr<TokenArray> open_ids(const DataFile& file, const config::Source& settings) {
  const Path path = file.name;
  const Path index = Path(path).replace_extension(".idx");
  if (path.extension() == ".bin" && is_there(index)) {
    return open_megatron(file, map_data_file(index));
  }
  if (file.bytes.starts_with(kNpyMagic)) return open_npy(file);
  if (is_llmc_shard(file)) return open_llmc_shard(file);
  refuse_if_packed(file);
  if (settings.has_type()) return open_headerless(file, id_type(settings.type()));
  if (path.extension() == ".npy") return open_npy(file);
  if (path.extension() == ".bin") {
    refuse(file.name, " has no header, and there is no ", index.string(),
           ". If it holds only ids, give the source's type, such as type=UINT16");
  }
  return nullptr;
}

bool is_json_lines(const Path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

}  // namespace

std::vector<Path> files_named_by(const std::string& path) {
  std::vector<Path> named{path};
  if (!is_there(path)) {
    if (is_there(path + ".bin") || is_there(path + ".idx")) return {path + ".bin"};
    if (path.find_first_of("*?[{") != std::string::npos) named = matches_of(path);
  }
  std::set<Path> files;
  for (Path& file : named) {
    files.insert(file.extension() == ".idx" && is_there(file) ? file.replace_extension(".bin")
                                                              : file);
  }
  return {files.begin(), files.end()};
}

OpenFile open_data_file(const Path& path, const config::Source& settings, const RowFields& fields) {
  const DataFile file = map_data_file(path);
  if (auto ids = open_ids(file, settings)) {
    if (settings.has_type() && ids->type() != id_type(settings.type())) {
      refuse(file.name, " holds ids of type ", ids->type().name(), ", but the source's type is ",
             id_type(settings.type()).name(), ". Leave that unset");
    }
    return ids;
  }
  if (is_tar(file.bytes) || path.extension() == ".tar") {
    if (fields.examples) return open_web_dataset(file, fields);
    refuse(file.name, " is a tar file, but the model takes no images, audio, labels or actions");
  }
  if (!is_json_lines(path)) return open_text(file);
  JsonRows rows(file, fields);
  if (rows.has_examples()) return std::make_unique<JsonRows>(std::move(rows));
  if (rows.has_prompts()) return rows;
  return open_json_documents(std::move(rows));
}

}  // namespace moiety
