#pragma once

#include <map>
#include <string>

namespace moiety {

// The file that each tensor is in. Refuses, by `name`, an index that is malformed or that points
// outside its folder.
std::map<std::string, std::string> parse_weight_index(std::string_view text,
                                                      const std::string& name);

}  // namespace moiety
