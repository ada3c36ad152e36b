#pragma once

#include "launcher/data/data_file.h"
#include "launcher/data/row_file.h"

namespace moiety {

// A JSONL file. Unless they are examples, all its rows have a prompt or none does.
class JsonRows final : public RowFile {
 public:
  // With `fields.examples`, a file of nothing but plain documents is still read as that.
  JsonRows(DataFile file, RowFields fields);

  const std::string& name() const override { return file_.name; }
  bool has_prompts() const { return has_prompts_; }
  bool has_examples() const { return fields_.examples; }
  bool is_text() const override { return is_text_; }

  void each_row(const Visit& visit) const override;
  JsonRow row_at(int64_t place) const override;
  std::string row_name(int64_t place) const override;

 private:
  std::string_view line_at(int64_t place) const;
  // Where the first line at or after `place` that is not blank has its first character.
  int64_t skip_blanks(int64_t place) const;
  int64_t next_line(int64_t place) const;
  bool has_only_documents() const;

  DataFile file_;
  std::string_view text_;
  RowFields fields_;
  bool has_prompts_ = false;
  bool is_text_ = false;
};

}  // namespace moiety
