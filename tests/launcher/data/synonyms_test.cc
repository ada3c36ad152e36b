#include "launcher/data/synonyms.h"

#include <set>

#include "tests/support/data_files.h"

namespace moiety::test {
namespace {

using testing::UnorderedElementsAre;

// All that forty keys make of the text.
std::set<std::string> rewordings(const std::string& text, const std::string& list, double replace,
                                 double insert, const std::vector<std::string>& protect = {},
                                 int64_t room = 100) {
  config::Augment::Text settings;
  settings.set_replace(replace);
  settings.set_insert(insert);
  for (const std::string& phrase : protect) settings.add_protect(phrase);
  const Synonyms synonyms(settings, list);
  const std::vector<uint8_t> bytes(text.begin(), text.end());
  std::set<std::string> results;
  for (uint64_t key = 0; key < 40; ++key) {
    const auto tokens =
        synonyms.reworded(std::vector<int32_t>(bytes.begin(), bytes.end()), room, key);
    results.emplace(tokens.begin(), tokens.end());
  }
  return results;
}

TEST(Rewording, ReplacesWholeWordsAndPhrasesAndKeepsCapitals) {
  const std::string list = "sep=,\r\n# sets\r\nbig , large,huge\r\rcafé;coffee house\r\n";
  EXPECT_THAT(rewordings("Big, bigger, big-ish", list, 1, 0),
              UnorderedElementsAre("Large, bigger, big-ish", "Huge, bigger, big-ish"));
  EXPECT_THAT(rewordings("“café” or coffee house", list, 1, 0),
              UnorderedElementsAre("“coffee house” or café"));
  EXPECT_THAT(rewordings("café", list, 0.5, 0), UnorderedElementsAre("café", "coffee house"));
  EXPECT_THAT(rewordings("big", list, 1, 0, {}, 1), UnorderedElementsAre("big", "huge"));
}

TEST(Rewording, ProtectedTermsAreNotReplacedSplitOrAdded) {
  const std::string list = "big, large, grand";
  EXPECT_THAT(rewordings("big Big Ben", list, 1, 0, {"big ben", "Grand"}),
              UnorderedElementsAre("large Big Ben"));
  EXPECT_THAT(rewordings("big Big Ben", list, 0, 1, {"big ben", "Grand"}),
              UnorderedElementsAre("large big Big Ben", "big large Big Ben"));
}

TEST(Rewording, ChangesPromptsAndDocumentsInTrainingOnly) {
  const TempFolder folder;
  const std::vector<std::string> settings{
      "data.augment.text.synonyms=" + folder.write("words.csv", "\xEF\xBB\xBFhot,warm\n"),
      "data.augment.text.replace=1", "data.sequence_length=8"};
  const auto text_of = [](const Batch& batch) {
    return std::string(batch.tokens.begin(), batch.tokens.end());
  };
  const Dataset rows =
      dataset_of(folder.write("a.jsonl", R"({"prompt": "hot?", "text": "hot"})"), settings);
  EXPECT_EQ(text_of(rows.training_batch({0, 1})), "warm?hot");
  EXPECT_EQ(rows.training_batch({0, 1}).target_count(), 4);
  EXPECT_EQ(text_of(rows.sequential_batch({0, 1})), "hot?hot");
  const std::string text = folder.write("a.txt", "a hot day, hot");
  EXPECT_EQ(text_of(dataset_of(text, settings).training_batch({0, 1})), "a warm d");

  const auto before = dataset_of(text, settings).fingerprints();
  folder.write("words.csv", "hot,spicy\n");
  EXPECT_NE(dataset_of(text, settings).fingerprints(), before);
  EXPECT_THAT(
      [&] { dataset_of(folder.write("b.jsonl", R"({"prompt": [1], "text": [2]})"), settings); },
      is_refused_with("only token ids"));
  folder.write("words.csv", "hot,warm\nhot spicy\n");
  EXPECT_THAT([&] { dataset_of(text, settings); }, is_refused_with("words.csv, line 2"));
  EXPECT_THAT([&] { dataset_of(text, {settings[1]}); }, is_refused_with("needs both"));
}

}  // namespace
}  // namespace moiety::test
