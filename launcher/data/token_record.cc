#include "launcher/data/token_record.h"

#include <zlib.h>

#include <span>

#include "launcher/data/patterns.h"
#include "launcher/tokenizer/vocabulary.h"
#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

struct TokenRecord {
  std::string data;
  std::string tokenizer;
  size_t pieces;
  uint32_t pieces_crc32;
  std::map<std::string, int32_t> added;
  std::optional<int32_t> end_token;
  std::vector<int64_t> skipped_rows;
  int64_t malformed_rows;
  std::vector<std::pair<std::string, int64_t>> inputs;  // with their numbers of rows
};

uint32_t crc_with(uint32_t crc, std::string_view bytes) {
  return crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

// Empty if there is no record, or if something other than moiety-tokenize has replaced the data.
std::optional<TokenRecord> record_of(const fs::path& data) {
  constexpr size_t kStartBytes = 1U << 16U;
  const fs::path path = data.parent_path() / concat('.', data.filename().string(), ".tokenizer");
  if (!is_there(path) || !is_there(data)) return std::nullopt;
  const nlohmann::json record = optional_settings(path);
  const MappedFile file(data);
  try {
    if (record.at("bytes") != file.bytes().size() ||
        record.at("start_crc32") != crc_with(0, file.bytes().substr(0, kStartBytes))) {
      return std::nullopt;
    }
    const nlohmann::json& end = record.at("end_token");
    return TokenRecord{
        .data = data,
        .tokenizer = record.at("tokenizer"),
        .pieces = record.at("pieces"),
        .pieces_crc32 = record.at("pieces_crc32"),
        .added = record.at("added"),
        .end_token = end.is_null() ? std::nullopt : std::optional(end.get<int32_t>()),
        .skipped_rows = record.value("skipped_rows", std::vector<int64_t>()),
        .malformed_rows = record.value("malformed_rows", int64_t{0}),
        .inputs = record.value("inputs", decltype(TokenRecord::inputs)())};
  } catch (const nlohmann::json::exception& error) {
    refuse(path.string(), " is damaged (", error.what(), "). Tokenize again, or remove it");
  }
}

// Opening the data reports a path that names nothing, and some commands never open it.
std::vector<fs::path> files_if_any(const config::Source& source) {
  try {
    return files_named_by(source.path());
  } catch (const InputError&) {
    return {};
  }
}

std::vector<TokenRecord> records_of(const config::Source& source) {
  std::vector<TokenRecord> records;
  for (const fs::path& file : files_if_any(source)) {
    if (auto record = record_of(file)) records.push_back(std::move(*record));
  }
  return records;
}

std::vector<TokenRecord> records_of(
    const google::protobuf::RepeatedPtrField<config::Source>& sources) {
  std::vector<TokenRecord> records;
  for (const config::Source& source : sources)
    std::ranges::move(records_of(source), std::back_inserter(records));
  return records;
}

uint32_t crc_of_pieces(std::span<const std::string> pieces) {
  uint32_t crc = 0;
  for (const std::string& piece : pieces) crc = crc_with(crc, {piece.c_str(), piece.size() + 1});
  return crc;
}

bool means_the_same(const TokenRecord& record, const Vocabulary& vocabulary) {
  return record.pieces <= vocabulary.pieces.size() &&
         record.pieces_crc32 == crc_of_pieces(std::span(vocabulary.pieces).first(record.pieces)) &&
         std::ranges::all_of(record.added, [&](const auto& token) {
           const auto found = vocabulary.added.find(token.first);
           return found == vocabulary.added.end() || found->second.id == token.second;
         });
}

}  // namespace

std::optional<int32_t> end_token_of(const config::Source& source) {
  if (source.has_end_token()) return source.end_token();
  const std::vector<fs::path> files = files_if_any(source);
  const auto record = files.empty() ? std::nullopt : record_of(files.front());
  return record ? record->end_token : std::nullopt;
}

std::vector<int64_t> rows_left_out_of(const std::string& file) {
  const auto record = record_of(file);
  return record ? record->skipped_rows : std::vector<int64_t>();
}

std::optional<std::string> origin_of_row(const std::string& file, int64_t row) {
  const auto record = record_of(file);
  if (!record) return std::nullopt;
  for (const int64_t skipped : record->skipped_rows) row += skipped <= row ? 1 : 0;
  for (const auto& [path, rows] : record->inputs) {
    if (row < rows) return concat(path, ", row ", row + 1);
    row -= rows;
  }
  return std::nullopt;
}

int64_t malformed_rows_before(const config::Source& source) {
  int64_t rows = 0;
  for (const TokenRecord& record : records_of(source)) rows += record.malformed_rows;
  return rows;
}

void check_token_records(const google::protobuf::RepeatedPtrField<config::Source>& sources,
                         const config::Run& run) {
  const std::vector<TokenRecord> records = records_of(sources);
  if (records.empty()) return;
  if (const std::string& tokenizer = run.model().tokenizer(); !tokenizer.empty()) {
    const Vocabulary vocabulary(tokenizer);
    for (const TokenRecord& record : records) {
      if (means_the_same(record, vocabulary)) continue;
      refuse(record.data, " was made with the tokenizer ", record.tokenizer,
             ", but its ids mean other tokens to the model's. Tokenize it again with --tokenizer '",
             tokenizer, "'");
    }
    return;
  }
  const std::vector<TokenRecord> training = records_of(run.data().train());
  const TokenRecord& first = training.empty() ? records.front() : training.front();
  for (const TokenRecord& record : records) {
    if (record.pieces == first.pieces && record.pieces_crc32 == first.pieces_crc32) continue;
    refuse(record.data, " was made with the tokenizer ", record.tokenizer, ", but ", first.data,
           " with another, ", first.tokenizer);
  }
}

}  // namespace moiety
