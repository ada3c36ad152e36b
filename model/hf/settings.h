// The JSON files of a Hugging Face folder, read with checked types.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "runtime/base/error.h"

namespace moiety {

// Refuses, by `name`, text that is not a JSON object of modest depth.
nlohmann::json parse_settings(std::string_view text, const std::string& name);

// The file that each tensor is in. Refuses, by `name`, an index that is malformed or that points
// outside its folder.
std::map<std::string, std::string> parse_weight_index(std::string_view text,
                                                      const std::string& name);

// From the usual name of a key to what one family's files call it.
struct HfSpellings {
  std::map<std::string, std::string> own = {};

  std::string of(const std::string& key) const { return own.contains(key) ? own.at(key) : key; }
};

// A value that is missing or of another type is refused by name. Null counts as missing.
struct HfSettings {
  std::string name;  // of the file or folder
  nlohmann::json values = nlohmann::json::object();
  HfSpellings spellings = {};

  bool has(const char* key) const { return values.contains(key) && !values[key].is_null(); }

  template <class T>
  T get(const char* key) const {
    if (!has(key)) refuse(name, " has no ", spellings.of(key));
    if (!holds<T>(values[key])) refuse_value(key);
    return values[key].get<T>();
  }

  template <class T>
  T get_or(const char* key, const T& otherwise) const {
    return has(key) ? get<T>(key) : otherwise;
  }

  // For a key that holds either one value or a list.
  template <class T>
  std::vector<T> get_list(const char* key) const {
    return has(key) && values[key].is_array() ? get<std::vector<T>>(key) : std::vector{get<T>(key)};
  }

  [[noreturn]] void refuse_value(const char* key) const {
    refuse(name, ": ", spellings.of(key), " cannot be ", values.at(key).dump());
  }

  // The library would silently truncate a fraction, or wrap a large number.
  template <class T>
  static bool holds(const nlohmann::json& value) {
    if constexpr (std::is_same_v<T, bool>) {
      return value.is_boolean();
    } else if constexpr (std::is_same_v<T, std::string>) {
      return value.is_string();
    } else if constexpr (std::is_same_v<T, double>) {
      return value.is_number();
    } else if constexpr (std::is_same_v<T, int>) {
      return value.is_number() && std::abs(value.get<double>()) <= INT32_MAX &&
             value.get<int>() == value.get<double>();
    } else {
      return value.is_array() &&
             std::all_of(value.begin(), value.end(), holds<typename T::value_type>);
    }
  }
};

}  // namespace moiety
