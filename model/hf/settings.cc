#include "model/hf/settings.h"

#include "absl/strings/str_replace.h"

namespace moiety {

nlohmann::json parse_settings(std::string_view text, const std::string& name) {
  using nlohmann::json;
  // Python writes these two, as for a tokenizer's length.
  const std::string valid =
      json::accept(text)
          ? std::string(text)
          : absl::StrReplaceAll(std::string(text),
                                {{R"(": NaN)", R"(": null)"}, {R"(": Infinity)", R"(": 1e30)"}});
  json settings;
  try {
    // Copying and printing recurse, so deep nesting would overflow the stack.
    settings = json::parse(valid, [&](int depth, json::parse_event_t, const json&) {
      if (depth > 64) refuse(name, " is nested too deeply");
      return true;
    });
  } catch (const json::exception& error) {
    refuse(name, " is not valid JSON: ", error.what());
  }
  if (!settings.is_object()) refuse(name, " is not a JSON object");
  return settings;
}

std::map<std::string, std::string> parse_weight_index(std::string_view text,
                                                      const std::string& name) {
  const nlohmann::json index = parse_settings(text, name);
  const auto entries = index.find("weight_map");
  if (entries == index.end() || !entries->is_object()) refuse(name, " has no weight_map");
  std::map<std::string, std::string> file_of;
  for (const auto& [tensor, entry] : entries->items()) {
    const std::string file = entry.is_string() ? entry.get<std::string>() : "";
    if (file.empty() || file.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      refuse(name, " puts ", tensor, " in ", entry.dump(), ", which is not a file in its folder");
    }
    file_of[tensor] = file;
  }
  return file_of;
}

}  // namespace moiety
