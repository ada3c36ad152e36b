#include "model/hf/tensors.h"

#include <fnmatch.h>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace moiety {
namespace {

bool matches(const HfName& row, const std::string& name, const Part& part) {
  const std::pair<std::string, std::string> ours = absl::StrSplit(row.ours, ':');
  return fnmatch(ours.first.c_str(), name.c_str(), 0) == 0 &&
         (ours.second.empty() || ours.second == part.name);
}

// `ours` are the elements of `part`. `prefix` is the layer's, in their names.
HfTensor tensor_for(const HfName& row, const std::string& prefix, const Parameter& parameter,
                    int32_t expert, const Part& part, Range ours) {
  const char* kind = parameter.name.ends_with("bias") ? "bias" : "weight";
  const std::string name =
      absl::StrReplaceAll(row.theirs, {{"*", kind}, {"#", std::to_string(expert)}});
  HfTensor tensor{name.empty() ? "" : prefix + name, parameter.shape, ours, ours.begin, row.layout};
  if (absl::StrContains(row.ours, ':')) {
    tensor.shape[0] = part.rows;
    tensor.first = 0;
  }
  if (parameter.of_experts() && !absl::StrContains(row.theirs, '#')) {
    tensor.first += expert * element_count(tensor.shape);
    tensor.shape.insert(tensor.shape.begin(), parameter.placement.experts);
  }
  if (!row.shape.empty()) {
    const int64_t left = element_count(tensor.shape) / std::abs(element_count(row.shape));
    tensor.shape = row.shape;
    std::ranges::replace(tensor.shape, -1, left);
  }
  return tensor;
}

}  // namespace

Shape HfTensor::stored_shape() const {
  Shape stored = shape;
  if (is_transposed()) std::swap(stored.back(), stored[stored.size() - 2]);
  if (layout == HfLayout::kDepthwise) stored.insert(stored.begin() + 1, 1);
  return stored;
}

std::vector<HfTensor::Run> HfTensor::runs(Range elements) const {
  const int64_t end = smaller(elements.end, ours.end);
  // Rows that keep their order are as good as one long row.
  const int64_t width = ours.size() / larger(1, std::ssize(rows_there));
  std::vector<Run> result;
  for (int64_t begin = larger(elements.begin, ours.begin); begin < end;) {
    const int64_t row = (begin - ours.begin) / width;
    const int64_t column = (begin - ours.begin) % width;
    result.push_back({{begin, smaller(end, begin - column + width)},
                      first + (rows_there.empty() ? 0 : rows_there[row]) * width + column});
    begin = result.back().elements.end;
  }
  return result;
}

std::vector<HfPiece> HfNames::pieces_of(const Parameter& parameter,
                                        const config::Model& model) const {
  const std::vector<std::string> words = absl::StrSplit(parameter.name, absl::MaxSplits('.', 2));
  const bool in_layer = words[0] == "layers";
  const std::string& name = in_layer ? words[2] : parameter.name;
  const std::string prefix = in_layer ? concat(layers, words[1], ".") : "";
  const int64_t width = element_count(Shape(parameter.shape.begin() + 1, parameter.shape.end()));
  const std::vector<Part> whole{{"", parameter.shape[0]}};
  const int32_t experts = parameter.placement.experts;
  std::vector<HfPiece> pieces;
  for (int32_t expert = parameter.of_experts() ? 0 : -1; expert < experts; ++expert) {
    Range ours;
    for (const Part& part : parameter.parts.empty() ? whole : parameter.parts) {
      ours = {ours.end, ours.end + part.rows * width};
      HfPiece& piece =
          pieces.emplace_back(parameter.key_of_expert(expert), parameter.shape, expert);
      for (const HfName& row : rows) {
        if (!matches(row, name, part)) continue;
        HfTensor& tensor =
            piece.tensors.emplace_back(tensor_for(row, prefix, parameter, expert, part, ours));
        const int64_t start = absl::StrContains(row.ours, ':') ? 0 : ours.begin / larger(1, width);
        for (int64_t index = 0; row.row_there != nullptr && index < part.rows; ++index) {
          tensor.rows_there.push_back(row.row_there(model, start + index) - start);
        }
      }
      require(!piece.tensors.empty(), piece.key, " has no name in Hugging Face's files");
    }
  }
  return pieces;
}

}  // namespace moiety
