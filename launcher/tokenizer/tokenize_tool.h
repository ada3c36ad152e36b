#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace moiety {

// Runs `moiety-tokenize --query` on a request, and returns its reply. The tool is the one that
// tools/moiety-tokenize or an install put beside this program, or else the one on the PATH.
nlohmann::json ask_tokenize_tool(const std::string& tokenizer, const nlohmann::json& request);

}  // namespace moiety
