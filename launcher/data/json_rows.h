#pragma once

#include <functional>
#include <vector>

#include "launcher/data/data_file.h"

namespace moiety {

struct RowFields {
  std::string text = "text";
  std::string prompt = "prompt";  // empty if prompts are ignored
};

// A string gives its bytes, and a list its ids.
struct JsonRow {
  std::vector<int32_t> tokens;  // the prompt and then the text; a string ends in kEndOfDocument
  int64_t prompt_length = 0;
  bool has_prompt = false;
  bool is_text = false;
};

// A JSONL file, whose rows are all of the same kind as its first. Errors name the line.
class JsonRows {
 public:
  JsonRows(DataFile file, RowFields fields);

  const std::string& name() const { return file_.name; }
  bool has_prompts() const { return has_prompts_; }
  bool is_text() const { return is_text_; }

  // `place` is where the row's line begins. Blank lines and empty documents are left out.
  void each_row(const std::function<void(int64_t place, JsonRow& row)>& visit) const;
  JsonRow row_at(int64_t place) const;
  // "FILE, line N". It counts the lines, so it is for errors.
  std::string line_name(int64_t place) const;

 private:
  std::string_view line_at(int64_t place) const;
  // Where the first line at or after `place` that is not blank has its first character.
  int64_t skip_blanks(int64_t place) const;

  DataFile file_;
  std::string_view text_;
  RowFields fields_;
  bool has_prompts_ = false;
  bool is_text_ = false;
};

}  // namespace moiety
