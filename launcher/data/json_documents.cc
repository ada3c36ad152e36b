#include "launcher/data/json_rows.h"

#include <algorithm>
#include <map>

#include "launcher/data/pieces.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

class JsonDocuments final : public TokenSource {
 public:
  JsonDocuments(JsonRows rows, Findings& findings)
      : TokenSource(rows.name()), rows_(std::move(rows)) {
    rows_.each_row(findings, [&](int64_t place, JsonRow& row) {
      places_.push_back(place);
      documents_.add(std::ssize(row.tokens));
      if (row.tokens.size() > kLongestReparsed) long_ones_[place] = std::move(row.tokens);
    });
    if (places_.empty()) refuse(name(), " is empty: none of its rows has any text");
  }

  int64_t size() const override { return documents_.size(); }
  bool is_text() const override { return rows_.is_text(); }
  bool has_documents() const override { return true; }

  std::vector<int64_t> document_starts(Range offsets) const override {
    std::vector<int64_t> starts;
    documents_.each_part(offsets, [&](size_t /*document*/, Range part, int64_t done) {
      if (part.begin == 0) starts.push_back(offsets.begin + done);
    });
    return starts;
  }

  void fetch(int64_t first, std::span<int64_t> ids) const override {
    const Range offsets{first, first + std::ssize(ids)};
    documents_.each_part(offsets, [&](size_t document, Range part, int64_t done) {
      const auto copy_from = [&](const std::vector<int32_t>& tokens) {
        if (std::ssize(tokens) < part.end) refuse(name(), " changed while it was in use");
        std::copy_n(tokens.begin() + part.begin, part.size(), ids.begin() + done);
      };
      const auto kept = long_ones_.find(places_[document]);
      if (kept == long_ones_.end()) {
        copy_from(rows_.row_at(places_[document]).tokens);
      } else {
        copy_from(kept->second);
      }
    });
  }

 private:
  // A sample parses the rows that it touches, so longer ones are kept in memory.
  static constexpr size_t kLongestReparsed = 1U << 16U;

  JsonRows rows_;
  std::vector<int64_t> places_;
  Pieces documents_;
  std::map<int64_t, std::vector<int32_t>> long_ones_;
};

}  // namespace

std::unique_ptr<TokenSource> open_json_documents(JsonRows rows, Findings& findings) {
  return std::make_unique<JsonDocuments>(std::move(rows), findings);
}

}  // namespace moiety
