#pragma once

#include <functional>

#include "launcher/data/json_row.h"
#include "runtime/core/error.h"

namespace moiety {

// A file of rows, each known by the place where it begins. Errors name the row. Several threads
// may read it at once.
class RowFile {
 public:
  using Visit = std::function<void(int64_t place, JsonRow& row)>;

  virtual ~RowFile() = default;

  virtual const std::string& name() const = 0;
  // All rows are like the first in this.
  virtual bool is_text() const = 0;
  // Empty documents are left out.
  virtual void each_row(const Visit& visit) const = 0;
  // Its media are ready to be read.
  virtual JsonRow row_at(int64_t place) const = 0;
  // "FILE, line N" or the like. It may be slow, so it is for errors.
  virtual std::string row_name(int64_t place) const = 0;

  // Puts the row's name before any refusal of `action`.
  auto naming_row(int64_t place, const auto& action) const {
    try {
      return action();
    } catch (const InputError& error) {
      refuse(row_name(place), ": ", error.what());
    }
  }

  void check_ids(int64_t place, const JsonRow& row, int32_t vocabulary) const {
    for (size_t offset = 0; offset < row.tokens.size(); ++offset) {
      if (row.tokens[offset] < vocabulary) continue;
      refuse(row_name(place), ": the token at offset ", offset, " has id ", row.tokens[offset],
             ", outside the model's vocabulary of ", vocabulary);
    }
  }

 protected:
  void check_like_first(int64_t place, const JsonRow& row) const {
    if (row.is_text == is_text()) return;
    refuse(row_name(place), ": either every row has strings or every row has ids");
  }
};

}  // namespace moiety
