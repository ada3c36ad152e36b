// JSON as Python writes it, which may have NaN, Infinity, and strings that are not valid Unicode.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace moiety {

// Such a value parses as neither a number nor a string, so it is an error only if it is used.
// Errors call the text "it".
nlohmann::json parse_json(std::string_view text);

// For errors: "-2", "a JSON object", "NaN" and so on.
std::string described(const nlohmann::json& value);

// For messages: in quotes, on one line, and not too long.
std::string quoted_key(const std::string& key);

// The size of the array's element that starts `rest`, up to the comma or bracket that ends it.
// It is all of `rest` if there is none.
size_t json_element_size(std::string_view rest);

}  // namespace moiety
