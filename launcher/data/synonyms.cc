#include "launcher/data/synonyms.h"

#include <xxhash.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "launcher/media/rng.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

constexpr size_t kLongestTerm = 200;
constexpr size_t kLargestGroup = 200;

// One character for each token, in lower case. What is not a byte becomes 0.
std::string folded_text(std::span<const int32_t> tokens) {
  std::string text;
  for (const int32_t token : tokens) {
    text += token >= 0 && token < 256 ? absl::ascii_tolower(static_cast<uint8_t>(token)) : '\0';
  }
  return text;
}

// The bytes of the space or punctuation that begins here, or 0 for a letter.
int64_t gap_at(std::string_view rest) {
  const auto first = static_cast<uint8_t>(rest.front());
  if (first < 0x80) return absl::ascii_isalnum(first) || first == '_' ? 0 : 1;
  if (first == 0xc2) return 2;  // U+0080 to U+00BF
  return rest.starts_with("\xe2\x80") || rest.starts_with("\xe3\x80") ? 3 : 0;
}

// An apostrophe or a hyphen between letters is part of the word.
std::vector<Range> words_in(std::string_view text) {
  std::vector<Range> words;
  for (int64_t next = 0; next < std::ssize(text);) {
    if (const int64_t gap = gap_at(text.substr(next)); gap > 0) {
      next += gap;
      continue;
    }
    const std::string_view between =
        words.empty() ? " " : text.substr(words.back().end, next - words.back().end);
    if (!between.empty() && between != "'" && between != "-" && between != "\u2019") {
      words.push_back({next, next});
    }
    words.back().end = ++next;
  }
  return words;
}

}  // namespace

Synonyms::Synonyms(config::Augment::Text settings, std::string_view list)
    : settings_(std::move(settings)) {
  for (const std::string& phrase : settings_.protect()) {
    const std::vector<Range> words = words_in(phrase);
    if (words.empty()) refuse("data.augment.text.protect has \"", phrase, "\", which is no word");
    const Range span{words.front().begin, words.back().end};
    protected_.insert(absl::AsciiStrToLower(phrase.substr(span.begin, span.size())));
    longest_ = larger(longest_, span.size());
  }
  int64_t number = 0;
  const std::string text = absl::StrReplaceAll(std::string(list), {{"\r\n", "\n"}, {"\r", "\n"}});
  for (const auto line : absl::StrSplit(text, '\n')) {
    ++number;
    const bool names_separator = number == 1 && absl::StartsWith(line, "sep=");  // for Excel
    if (line.empty() || line.front() == '#' || names_separator) continue;
    std::vector<std::string> terms;
    for (const auto cell :
         absl::StrSplit(line, absl::ByAnyChar(",;\t\""), absl::SkipWhitespace())) {
      terms.emplace_back(absl::StripAsciiWhitespace(cell));
    }
    const auto too_long = [](const std::string& term) { return term.size() > kLongestTerm; };
    if (terms.size() == 1 || terms.size() > kLargestGroup || std::ranges::any_of(terms, too_long)) {
      refuse(settings_.synonyms(), ", line ", number, ": a line needs 2 to ", kLargestGroup,
             " synonyms, with commas between them, of at most ", kLongestTerm, " bytes each");
    }
    add_group(terms);
  }
  if (is_on() && synonyms_.empty()) refuse(settings_.synonyms(), " has no synonyms to use");
}

bool Synonyms::has_protected_word(const std::string& term) const {
  const std::string text = absl::AsciiStrToLower(term);
  const std::vector<Range> words = words_in(text);
  for (const Range first : words) {
    for (const Range last : words) {
      if (last.end > first.begin &&
          protected_.contains(text.substr(first.begin, last.end - first.begin))) {
        return true;
      }
    }
  }
  return false;
}

void Synonyms::add_group(const std::vector<std::string>& terms) {
  std::vector<std::string> usable;
  for (const std::string& term : terms) {
    if (!has_protected_word(term)) usable.push_back(term);
  }
  for (const std::string& term : usable) {
    const std::string key = absl::AsciiStrToLower(term);
    hash_ = XXH3_64bits_withSeed(term.data(), term.size(), hash_ + usable.size());
    longest_ = larger(longest_, std::ssize(key));
    for (const std::string& other : usable) {
      if (absl::AsciiStrToLower(other) != key) synonyms_[key].push_back(other);
    }
  }
}

std::vector<Synonyms::Term> Synonyms::terms_in(std::span<const int32_t> tokens) const {
  const std::string text = folded_text(tokens);
  const std::vector<Range> words = words_in(text);
  const auto phrase = [&](size_t first, size_t end) {
    return text.substr(words[first].begin, words[end - 1].end - words[first].begin);
  };
  // Where the longest phrase that starts at `first` and passes the test ends, or `first`.
  const auto match = [&](size_t first, size_t limit, const auto& known) {
    size_t best = first;
    for (size_t end = first + 1;
         end <= limit && words[end - 1].end - words[first].begin <= longest_; ++end) {
      if (known.contains(phrase(first, end))) best = end;
    }
    return best;
  };
  std::vector<size_t> guarded_until(words.size());
  for (size_t word = 0; word < words.size(); ++word) {
    guarded_until[word] = match(word, words.size(), protected_);
  }
  std::vector<Term> terms;
  for (size_t first = 0, free_until = 0; first < words.size();) {
    size_t end = first;
    for (size_t word = first; word == first || word < end; ++word) {
      end = std::max(end, guarded_until[word]);
    }
    const std::vector<std::string>* synonyms = nullptr;
    if (end == first) {
      free_until = std::max(free_until, first);
      while (free_until < words.size() && guarded_until[free_until] == free_until) ++free_until;
      end = match(first, free_until, synonyms_);
      if (end > first) synonyms = &synonyms_.at(phrase(first, end));
    }
    end = std::max(end, first + 1);
    terms.push_back({{words[first].begin, words[end - 1].end}, synonyms});
    first = end;
  }
  return terms;
}

std::vector<int32_t> Synonyms::reworded(std::span<const int32_t> tokens, int64_t room,
                                        uint64_t key) const {
  const std::vector<Term> terms = terms_in(tokens);
  std::vector<std::string> inserted(terms.size());
  std::vector<std::string> replaced(terms.size());
  Rng rng(key);
  for (size_t index = 0; index < terms.size(); ++index) {
    const Term& term = terms[index];
    if (term.synonyms == nullptr) continue;
    const auto any_synonym = [&] {
      return (*term.synonyms)[rng.up_to(std::ssize(*term.synonyms) - 1)];
    };
    if (rng.fraction() < settings_.replace()) {
      std::string word = any_synonym();
      if (absl::ascii_isupper(static_cast<uint8_t>(tokens[term.tokens.begin]))) {
        word[0] = absl::ascii_toupper(static_cast<uint8_t>(word[0]));
      }
      if (const int64_t growth = std::ssize(word) - term.tokens.size(); growth <= room) {
        room -= growth;
        replaced[index] = std::move(word);
      }
    }
    if (rng.fraction() < settings_.insert()) {
      if (const std::string word = any_synonym() + " "; std::ssize(word) <= room) {
        room -= std::ssize(word);
        inserted[rng.up_to(std::ssize(terms) - 1)] += word;
      }
    }
  }
  std::vector<int32_t> result;
  int64_t done = 0;
  for (size_t index = 0; index < terms.size(); ++index) {
    const Range term = terms[index].tokens;
    result.insert(result.end(), tokens.begin() + done, tokens.begin() + term.begin);
    for (const char byte : inserted[index] + replaced[index]) {
      result.push_back(static_cast<uint8_t>(byte));
    }
    done = replaced[index].empty() ? term.begin : term.end;
  }
  result.insert(result.end(), tokens.begin() + done, tokens.end());
  return result;
}

void Synonyms::reword(JsonRow& row, int64_t room, uint64_t key) const {
  if (!is_on() || !row.is_text) return;
  const std::span<const int32_t> all = row.tokens;
  std::vector<int32_t> tokens = reworded(all.first(row.prompt_length), room, random_bits(key, 0));
  room -= std::ssize(tokens) - row.prompt_length;
  std::vector<int32_t> text(all.begin() + row.prompt_length, all.end());
  if (!row.has_prompt || settings_.answers()) text = reworded(text, room, random_bits(key, 1));
  row.prompt_length = std::ssize(tokens);
  tokens.insert(tokens.end(), text.begin(), text.end());
  row.tokens = std::move(tokens);
}

}  // namespace moiety
