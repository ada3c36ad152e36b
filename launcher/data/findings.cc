#include "launcher/data/findings.h"

#include <map>

#include "absl/strings/str_join.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

constexpr size_t kMostUnusedNamed = 20;

// For a part of a row, the setting that would let a model learn from it.
const std::map<std::string, std::string> kRemedies{
    {"\"label\"", "model.heads.classes"},  {".cls", "model.heads.classes"},
    {"\"action\"", "model.heads.actions"}, {"\"image\"", "model.image.fusion"},
    {"\"images\"", "model.image.fusion"},  {"\"audio\"", "model.audio.fusion"},
    {"\"audios\"", "model.audio.fusion"}};

}  // namespace

void Findings::add_malformed_row(const std::function<std::string()>& describe) {
  if (++malformed_rows_ <= kMostRowsNamed) lines_.push_back("skipping " + describe());
}

void Findings::add_unused(const std::string& part) {
  const bool has_room = unused_.size() < kMostUnusedNamed || kRemedies.contains(part);
  unused_.insert(has_room || unused_.contains(part) ? part : "others");
}

void Findings::add_warning(std::string line) {
  if (std::ssize(lines_) < kMostRowsNamed) lines_.push_back(std::move(line));
}

std::vector<std::string> Findings::warnings(const std::string& source) const {
  std::vector<std::string> lines = lines_;
  if (malformed_rows_ > kMostRowsNamed) {
    lines.push_back(concat("skipping ", malformed_rows_, " malformed rows of ", source, " in all"));
  }
  std::vector<std::string> parts;
  for (const std::string& part : unused_) {
    parts.push_back(kRemedies.contains(part) ? concat(part, " (see ", kRemedies.at(part), ")")
                                             : part);
  }
  if (!parts.empty()) {
    lines.push_back(concat("the rows of ", source,
                           " have parts that this run does not use: ", absl::StrJoin(parts, ", ")));
  }
  return lines;
}

}  // namespace moiety
