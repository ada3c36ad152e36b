#pragma once

#include <optional>
#include <string>
#include <vector>

namespace moiety {

struct RankStatus {
  std::string host;
  // The collective that the rank waits in, or "" for none. Nothing if the rank did not answer.
  std::optional<std::string> waiting_in;
};

// Says, for an error message, which ranks keep the others waiting.
std::string name_stragglers(const std::vector<RankStatus>& ranks);

}  // namespace moiety
