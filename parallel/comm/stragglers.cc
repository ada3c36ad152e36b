#include "parallel/comm/stragglers.h"

#include <map>

#include "absl/strings/str_join.h"
#include "runtime/base/error.h"

namespace moiety {

std::string name_stragglers(const std::vector<RankStatus>& ranks) {
  std::map<std::optional<std::string>, std::vector<std::string>> groups;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    groups[ranks[rank].waiting_in].push_back(concat("rank ", rank, " on ", ranks[rank].host));
  }
  const auto listed = [](std::vector<std::string> names) {
    constexpr size_t kMost = 8;
    const std::string rest =
        names.size() > kMost ? concat(" and ", names.size() - kMost, " more") : "";
    names.resize(std::min(names.size(), kMost));
    return absl::StrJoin(names, ", ") + rest;
  };
  // A rank that is silent explains all the others, and one that is busy explains those that wait.
  if (groups.contains(std::nullopt)) {
    return listed(groups[std::nullopt]) + " did not arrive (dead, frozen or cut off)";
  }
  if (groups.contains("")) {
    return listed(groups[""]) + " did not arrive (alive, but still computing or stuck on a file)";
  }
  std::vector<std::string> parts;
  parts.reserve(groups.size());
  for (const auto& [what, names] : groups) {
    parts.push_back(concat(listed(names), " in ", what.value_or("")));
  }
  return "every rank is waiting, so a link may be down (" + absl::StrJoin(parts, "; ") + ")";
}

}  // namespace moiety
