#include "launcher/hf/weight_index.h"

#include "model/hf/settings.h"

namespace moiety {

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
