#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "launcher/config/media.pb.h"
#include "launcher/data/json_row.h"

namespace moiety {

// Replaces and inserts words from a user's list, in text that is tokens of bytes.
class Synonyms {
 public:
  static bool is_on(const config::Augment::Text& settings) {
    return settings.replace() > 0 || settings.insert() > 0;
  }

  // `list` has a group of synonyms on each line.
  Synonyms(config::Augment::Text settings, std::string_view list);

  bool is_on() const { return is_on(settings_); }
  // A hash of the list's terms, which line ends and spacing do not change.
  uint64_t hash() const { return hash_; }

  // Tokens that are not bytes stay. A change is left out if the text would grow beyond `room`.
  std::vector<int32_t> reworded(std::span<const int32_t> tokens, int64_t room, uint64_t key) const;
  void reword(JsonRow& row, int64_t room, uint64_t key) const;

 private:
  // A word, or a phrase that is listed or protected.
  struct Term {
    Range tokens;
    const std::vector<std::string>* synonyms = nullptr;
  };

  void add_group(const std::vector<std::string>& terms);
  bool has_protected_word(const std::string& term) const;
  std::vector<Term> terms_in(std::span<const int32_t> tokens) const;

  config::Augment::Text settings_;
  std::unordered_set<std::string> protected_;                           // in lower case
  std::unordered_map<std::string, std::vector<std::string>> synonyms_;  // by lower case
  int64_t longest_ = 0;
  uint64_t hash_ = 0;
};

}  // namespace moiety
