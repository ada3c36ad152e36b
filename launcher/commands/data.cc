#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "launcher/commands/command.h"
#include "launcher/generate/prompts.h"
#include "launcher/job/resolve.h"
#include "launcher/train/training_inputs.h"
#include "runtime/kernels/team.h"

namespace moiety {
namespace {

// One document of a sample, in the form of a row of `input_ids` and `labels`.
struct ShownRow {
  static constexpr int32_t kIgnored = -100;

  ShownRow(const Batch& batch, Range rows) {
    const auto label_after = [&](int64_t row) {
      return row < rows.begin || batch.targets[row] == kernels::kNone ? kIgnored
                                                                      : batch.targets[row];
    };
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      labels.push_back(label_after(row - 1));
      const auto item = std::ranges::find(batch.media, row,
                                          [](const MediaItem& each) { return each.rows.begin; });
      if (item == batch.media.end()) {
        ids.push_back(batch.tokens[row]);
      } else {
        ids.push_back(concat("<", name_of(item->modality), ">"));
        row = item->rows.end - 1;
      }
    }
    // A sample holds its last token only as a target.
    if (const int32_t last = label_after(rows.end - 1); last != kIgnored) {
      ids.push_back(last);
      labels.push_back(last);
    }
  }

  nlohmann::ordered_json ids = nlohmann::ordered_json::array();
  Tokens labels;
};

std::vector<std::string> texts_of(const std::vector<Tokens>& pieces, const TrainingInputs& inputs) {
  const config::Model& model = inputs.run.model();
  if (model.has_tokenizer()) {
    return decode_continuations(model, std::vector<Tokens>(pieces.size()), pieces);
  }
  std::vector<std::string> texts;
  for (const Tokens& piece : pieces) {
    if (!inputs.training->has_text()) {
      texts.push_back(concat(" ", absl::StrJoin(piece, " "), " "));
      continue;
    }
    std::string& text = texts.emplace_back();
    for (const int32_t token : piece) {
      text += token > UINT8_MAX ? "<|endoftext|>" : std::string(1, static_cast<char>(token));
    }
  }
  return texts;
}

void print_marked(const std::vector<ShownRow>& rows, const TrainingInputs& inputs) {
  std::vector<Tokens> pieces;
  std::vector<std::array<std::string, 2>> marks;  // before and after each
  for (const ShownRow& row : rows) {
    for (size_t index = 0; index < row.ids.size(); ++index) {
      const bool is_target = row.labels[index] != ShownRow::kIgnored;
      const bool is_item = row.ids[index].is_string();
      if (index == 0 || is_item || is_target != (row.labels[index - 1] != ShownRow::kIgnored)) {
        pieces.emplace_back();
        marks.push_back({index == 0 ? "\n---\n" : is_target ? "⟦" : "", is_target ? "⟧" : ""});
      }
      if (is_item) marks.back()[0] += row.ids[index].get<std::string>();
      if (!is_item) pieces.back().push_back(row.ids[index]);
    }
  }
  const std::vector<std::string> texts = texts_of(pieces, inputs);
  for (size_t index = 0; index < texts.size(); ++index) {
    std::cout << marks[index][0] << printable(texts[index]) << marks[index][1];
  }
  std::cout << std::endl;
}

void show_data(World& world, const Arguments& arguments) {
  config::Run given;
  int64_t number = 0;
  world.together("reading the configuration", [&] {
    given = read_config(arguments.operand(0), arguments.overrides());
    number = arguments.integer("sample", 0, 0, int64_t{1} << 50U);
  });
  const TrainingInputs inputs = open_training_inputs(world, given, false);
  world.on_leader("showing a sample", [&] {
    inputs.training->warn();
    inputs.validation->warn();
    const Batch batch = inputs.training->training_batch({number, number + 1});
    std::vector<ShownRow> rows;
    for (const Range document : batch.documents()) rows.emplace_back(batch, document);
    if (!arguments.has("json")) {
      std::cout << describe_data(inputs) << "\nSample " << number << ", with its targets in ⟦ ⟧:";
      return print_marked(rows, inputs);
    }
    for (const ShownRow& row : rows) {
      std::cout << nlohmann::ordered_json{{"input_ids", row.ids}, {"labels", row.labels}} << "\n";
    }
  });
}

}  // namespace

extern const Command kDataCommand{
    .name = "data",
    .operands = {"CONFIG"},
    .summary = "Count a run's rows, tokens and steps, and print a sample with its targets marked.",
    .details = "It takes what train takes, but needs no output and loads no weights.",
    .options = {{"sample", "N", "its number in the training order (0)"},
                {"json", nullptr, "print input_ids and labels, a line for each of its rows"}},
    .run = show_data};

}  // namespace moiety
