#include "launcher/data/findings.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

constexpr size_t kMostUnusedNamed = 20;

// What would let a model learn from it.
struct Remedy {
  std::string_view part, setting;
};
constexpr std::array kRemedies{
    Remedy{"\"label\"", "model.heads.classes"},  Remedy{".cls", "model.heads.classes"},
    Remedy{"\"action\"", "model.heads.actions"}, Remedy{"\"image\"", "model.image.fusion"},
    Remedy{"\"images\"", "model.image.fusion"},  Remedy{"\"audio\"", "model.audio.fusion"},
    Remedy{"\"audios\"", "model.audio.fusion"}};

const Remedy* remedy_for(const std::string& part) {
  const auto* found = std::ranges::find(kRemedies, part, &Remedy::part);
  return found == kRemedies.end() ? nullptr : found;
}

}  // namespace

void Findings::add_malformed_row(const std::function<std::string()>& describe) {
  if (++malformed_rows_ <= kMostRowsNamed) lines_.push_back("skipping " + describe());
}

void Findings::add_unused(const std::string& part) {
  const bool has_room = unused_.size() < kMostUnusedNamed || remedy_for(part) != nullptr;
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
    const Remedy* remedy = remedy_for(part);
    parts.push_back(remedy == nullptr ? part : concat(part, " (see ", remedy->setting, ")"));
  }
  if (!parts.empty()) {
    lines.push_back(concat("the rows of ", source,
                           " have parts that this run does not use: ", absl::StrJoin(parts, ", ")));
  }
  return lines;
}

}  // namespace moiety
