#include "launcher/data/row_length.h"

#include <algorithm>

#include "launcher/data/token_record.h"

namespace moiety {
namespace {

constexpr const char* kOrSkip = ", or set the source's skip_long_rows=true";

std::string length_needed(int64_t inputs, int64_t length, const char* or_more) {
  return concat("the row needs data.sequence_length=", inputs, or_more, ", not ", length,
                ". Raise that", kOrSkip);
}

}  // namespace

int32_t context_of(const config::Model& model) {
  constexpr int32_t kLongestSequence = 1 << 20;
  return model.context_length() > 0 ? std::min(kLongestSequence, model.context_length())
                                    : kLongestSequence;
}

void check_row_fits(int64_t inputs, int64_t length, const char* or_more) {
  if (inputs > length) refuse(length_needed(inputs, length, or_more));
}

void check_row_fits(const RowFile& file, int64_t place, int64_t inputs, int64_t length,
                    int32_t context) {
  if (inputs <= length) return;
  const std::vector<int64_t> places = file.places();
  const int64_t row = std::ranges::find(places, place) - places.begin();
  const std::string name = origin_of_row(file.name(), row).value_or(file.row_name(place));
  if (inputs <= context || length > context) refuse(name, ": ", length_needed(inputs, length, ""));
  refuse(name, ": the row has ", inputs + 1, " tokens, too many for the model's context of ",
         context, ". Shorten it", kOrSkip);
}

}  // namespace moiety
