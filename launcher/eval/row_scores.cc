#include "launcher/eval/row_scores.h"

#include <unistd.h>

#include <cstring>
#include <map>
#include <nlohmann/json.hpp>

#include "launcher/data/row_file.h"
#include "launcher/data/token_record.h"
#include "launcher/losses/document_scores.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

// Each row's number, by its place. In a file that was tokenized, it is the one that its text had.
std::map<int64_t, int64_t> row_numbers_of(const RowFile& file) {
  const std::vector<int64_t> left_out = rows_left_out_of(file.name());
  std::map<int64_t, int64_t> numbers;
  int64_t number = 0;
  for (const int64_t place : file.places()) {
    while (std::ranges::binary_search(left_out, number)) ++number;
    numbers[place] = number++;
  }
  return numbers;
}

}  // namespace

RowScores::RowScores(const Dataset& data, std::filesystem::path file, const World& world)
    : data_(data), file_(std::move(file)), world_(world) {
  namespace fs = std::filesystem;
  world.on_leader("checking --log-probabilities", [&] {
    if (!data.model().heads().language())
      refuse("--log-probabilities needs a model of text, but model.heads.language is false");
    for (size_t source = 0; source < data.names().size(); ++source) {
      if (data.source(source).rows_in(0).empty()) {
        refuse("--log-probabilities needs conversations, prompts with answers, or pairs, but ",
               data.names()[source], " has none");
      }
    }
    if (fs::exists(file_) && !MappedFile(file_).bytes().starts_with(R"({"row":)")) {
      refuse("--log-probabilities: ", file_.string(),
             " holds something else, which would be lost. Name another file");
    }
    if (file_.empty() || access(fs::absolute(file_).parent_path().c_str(), W_OK) != 0)
      refuse("--log-probabilities: cannot write \"", file_.string(), '"');
  });
}

void RowScores::add(const LocalModel& model, size_t source, const Batch& batch,
                    const Tensor& states) {
  Tape tape(false);
  const DocumentScores scores(tape, model.decoder.head(), batch, Var(states));
  const std::vector<double> sums = scores.sums();
  const SampleSource& from = data_.source(source);
  size_t next = 0;
  for (const int64_t sample : batch.samples) {
    const int64_t documents = std::ssize(from.rows_in(sample)) * from.most_items().sides;
    for (int64_t document = 0; document < documents; ++document, ++next)
      own_.push_back({source, sample, document, scores.targets().at(next), sums.at(next)});
  }
}

std::string RowScores::lines_of(const std::vector<Score>& scores) const {
  using Line = nlohmann::ordered_json;
  std::map<const RowFile*, std::map<int64_t, int64_t>> numbers;
  std::map<std::tuple<size_t, std::string, int64_t>, Line> lines;  // by source, file and row
  for (const auto& [source, sample, document, targets, sum] : scores) {
    const SampleSource& from = data_.source(source);
    if (targets == 0 && !from.has_pairs()) continue;  // it has only a label or an action
    const auto [file, place] = from.rows_in(sample)[document / from.most_items().sides];
    if (!numbers.contains(file)) numbers[file] = row_numbers_of(*file);
    const int64_t row = numbers[file].at(place);
    const std::string side = document % 2 == 0 ? "chosen_" : "rejected_";
    const std::string prefix = from.has_pairs() ? side : "";
    Line& line = lines[{source, file->name(), row}];
    line["row"] = row;
    line[prefix + "log_probability"] = sum;
    line[prefix + "tokens"] = targets;
  }
  std::string text;
  for (auto& [key, line] : lines) {
    if (data_.names().size() > 1) line["source"] = data_.names()[std::get<0>(key)];
    if (numbers.size() > data_.names().size()) line["file"] = std::get<1>(key);
    text += line.dump(-1, ' ', false, Line::error_handler_t::replace) + "\n";
  }
  return text;
}

void RowScores::write() const {
  constexpr const char* kWriting = "writing the log-probabilities";
  const std::vector<std::string> parts = world_.gather_to_all(
      {reinterpret_cast<const char*>(own_.data()), own_.size() * sizeof(Score)}, kWriting);
  world_.on_leader(kWriting, [&] {
    std::vector<Score> all;
    for (const std::string& part : parts) {
      for (size_t at = 0; at < part.size(); at += sizeof(Score))
        std::memcpy(&all.emplace_back(), &part[at], sizeof(Score));
    }
    write_atomically(file_, lines_of(all));
  });
}

}  // namespace moiety
