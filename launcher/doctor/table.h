// Results are rows of JSON, which programs read as they are and people as a table.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "runtime/base/dtype.h"

namespace moiety {

using Record = nlohmann::ordered_json;

struct Column {
  const char* key;
  const char* heading;
  int decimals = 0;
  double unit = 1;  // numbers are shown as multiples of this
};

// A value that a row lacks is a dash, and a column that all lack is left out.
std::string table_of(const Record& rows, const std::vector<Column>& columns);

// For an even count, the greater of the middle two. `values` must not be empty.
double median_of(std::vector<double> values);

inline const char* precision_name(DType dtype) { return dtype == DType::kBF16 ? "bf16" : "fp32"; }

}  // namespace moiety
