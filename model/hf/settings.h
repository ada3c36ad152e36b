#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "model/hf/family.h"
#include "runtime/base/error.h"

namespace moiety {

// Refuses, by `name`, text that is not a JSON object of modest depth.
nlohmann::json parse_settings(std::string_view text, const std::string& name);

// The keys that a family reads, with their defaults.
nlohmann::json default_settings(const HfFamily& family);
// What the family's config.json calls `key`.
std::string spelling_of(const HfFamily& family, const std::string& key);

// A config.json as transformers understands it: its family's defaults are filled in, and keys that
// the family does not read are absent, as are nulls. What moiety does not implement is refused.
class HfSettings {
 public:
  HfSettings(std::string_view text, std::string name);

  const HfFamily& family() const { return *family_; }
  bool has(const char* key) const { return values_.contains(key) && !values_[key].is_null(); }
  bool is_list(const char* key) const { return has(key) && values_[key].is_array(); }

  template <class T>
  T get(const char* key) const {
    if (!has(key)) refuse(name_, " has no ", spelling_of(*family_, key));
    if (!holds<T>(values_[key])) refuse_value(key);
    return values_[key].get<T>();
  }

  template <class T>
  T get_or(const char* key, const T& otherwise) const {
    return has(key) ? get<T>(key) : otherwise;
  }

  [[noreturn]] void refuse_value(const char* key) const;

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

 private:
  std::string name_;
  nlohmann::json values_;
  const HfFamily* family_;
};

}  // namespace moiety
