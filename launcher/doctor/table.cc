#include "launcher/doctor/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"

namespace moiety {

std::string table_of(const Record& rows, const std::vector<Column>& columns) {
  std::vector<std::string> lines(rows.size() + 1);
  for (const Column& column : columns) {
    if (std::none_of(rows.begin(), rows.end(),
                     [&](const Record& row) { return row.contains(column.key); })) {
      continue;
    }
    std::vector<std::string> cells{column.heading};
    bool numeric = false;
    for (const Record& row : rows) {
      const Record value = row.value(column.key, Record("-"));
      numeric = numeric || value.is_number();
      cells.push_back(value.is_number() ? absl::StrFormat("%.*f", column.decimals,
                                                          value.get<double>() / column.unit)
                                        : value.get<std::string>());
    }
    const auto width = static_cast<int>(std::ranges::max(cells, {}, &std::string::size).size());
    for (size_t line = 0; line < lines.size(); ++line) {
      absl::StrAppendFormat(&lines[line], "%*s  ", numeric ? width : -width, cells[line]);
    }
  }
  std::string text;
  for (std::string& line : lines) {
    absl::StripTrailingAsciiWhitespace(&line);
    text += line + "\n";
  }
  return text;
}

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

}  // namespace moiety
