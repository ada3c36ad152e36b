#include "launcher/report/log_reader.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"

namespace moiety {
namespace {

constexpr int64_t kLongestLogLine = 256 << 20;

// The line's step, or -1.
int64_t step_in(std::string_view line) {
  constexpr std::string_view kKey = "\"step\"";
  const size_t key = line.find(kKey);
  if (key == std::string_view::npos) return -1;
  line.remove_prefix(std::min(line.size(), line.find_first_not_of(": \t", key + kKey.size())));
  int64_t step = -1;
  std::from_chars(line.data(), line.data() + line.size(), step);
  return step;
}

}  // namespace

LogReader::LogReader(std::filesystem::path path, StepRange steps)
    : path_(std::move(path)),
      steps_(steps),
      buffer_(std::make_unique_for_overwrite<char[]>(kLongestLogLine)) {
  if (!std::filesystem::is_regular_file(path_)) refuse(path_.string(), " is not a regular file");
  file_.open(path_, std::ios::binary);
  if (!file_) refuse("cannot read ", path_.string(), ": ", std::generic_category().message(errno));
}

std::optional<std::string_view> LogReader::read_line() {
  file_.getline(buffer_.get(), kLongestLogLine);
  const int64_t count = file_.gcount();
  if (file_.bad()) fail("cannot read ", path_.string());
  if (count == 0) return std::nullopt;
  if (file_.fail()) refuse(path_.string(), " has a line of over ", kLongestLogLine >> 20, " MiB");
  offset_ += count;
  return std::string_view(buffer_.get(), file_.eof() ? count : count - 1);
}

std::optional<LogReader::Line> LogReader::next() {
  while (true) {
    const int64_t offset = offset_;
    const std::optional<std::string_view> text = read_line();
    if (!text) return std::nullopt;
    if (text->find_first_not_of(" \t\r\xEF\xBB\xBF") == std::string_view::npos) continue;
    if (file_.eof() && !nlohmann::json::accept(*text)) {
      if (text->find("}\r{") == std::string_view::npos) return std::nullopt;  // not yet finished
      refuse(path_.string(), " is not JSON Lines: its lines end in CR, and not in LF or CRLF");
    }
    const int64_t step = step_in(*text);
    if (step <= last_step_) {
      leave_out();
      continue;
    }
    last_step_ = step;
    if (steps_.contains(step)) return Line{step, offset, *text};
  }
}

std::string_view LogReader::text_at(int64_t offset) {
  file_.clear();
  file_.seekg(offset);
  offset_ = offset;
  return read_line().value_or("");
}

std::string LogReader::complaint() const {
  if (left_out_ == 0) return "";
  return concat(path_.string(), ": left out ", left_out_,
                left_out_ == 1 ? " line that is" : " lines that are", " damaged or out of order");
}

}  // namespace moiety
