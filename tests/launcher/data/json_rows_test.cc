// Files of JSON rows: the ways people write them, and rows that are malformed.
#include "absl/strings/str_join.h"
#include "tests/support/data_files.h"

namespace moiety::test {
namespace {

using testing::HasSubstr;

class JsonFiles : public testing::Test {
 protected:
  static std::string good_rows(int count) {
    std::string rows;
    for (int row = 0; row < count; ++row) rows += concat(R"({"text": "row )", row, "\"}\n");
    return rows;
  }

  Dataset open(const std::string& contents, const std::vector<std::string>& settings = {}) const {
    return dataset_of(folder.write("a.jsonl", contents), settings);
  }

  TempFolder folder;
};

TEST_F(JsonFiles, AnArrayOfRowsIsTheSameAsItsLines) {
  const std::vector<std::string> rows{R"({"text": "a, \"b\"] \\", "more": [{"x": "}"}, []]})",
                                      R"({"text": "é{"})"};
  const auto expected = tokens_in("a.jsonl", absl::StrJoin(rows, "\n"));
  for (const char* name : {"a.json", "a.jsonl", "part-000"}) {
    EXPECT_EQ(tokens_in(name, "[" + absl::StrJoin(rows, ",") + "]"), expected);
    EXPECT_EQ(
        tokens_in(name, "\xEF\xBB\xBF\r\n[\r\n " + absl::StrJoin(rows, " ,\r\n ") + "\r\n]\r\n"),
        expected);
  }
  EXPECT_EQ(tokens_in("a.json", "[{\n  \"text\":\n\"a\"\n}, 7]"), tokens_in("a.txt", "a"));
}

TEST_F(JsonFiles, ABrokenArrayIsRefusedWhole) {
  const std::string array = R"([{"text": "one"}, {"text": "two"}, {"text": "three"}])";
  for (size_t size = 1; size < array.size(); ++size) {
    EXPECT_THAT([&] { open(array.substr(0, size)); }, is_refused_with("array has no end")) << size;
  }
  EXPECT_THAT([&] { open(array + array); }, is_refused_with("more after its array"));
  EXPECT_THAT([&] { open(R"([{"text": "one"}, ])"); }, is_refused_with("a comma too many"));
  EXPECT_THAT([&] { open("[ ]"); }, is_refused_with("is empty"));
  EXPECT_THAT([&] { open("[{\"text\": \"one\"},\n{\"text\": \"two\"} {\"text\": \"three\"}]"); },
              is_refused_with("line 2, row 2: the array is damaged"));
}

TEST_F(JsonFiles, RowsAreKnownByTheirContentsUnlessTheNameSaysText) {
  const std::string rows = good_rows(2);
  EXPECT_EQ(tokens_in("part-000", rows), tokens_in("a.jsonl", rows));
  EXPECT_EQ(tokens_in("a.txt", rows).size(), rows.size() + 1);
  for (const std::string text : {"{ int a; }\n", "[1] Notes\n", "{}\n"}) {
    EXPECT_EQ(tokens_in("a.md", text), tokens_in("a.txt", text));
  }
}

TEST_F(JsonFiles, WhatOnlyPythonWritesIsHarmlessInKeysThatAreNotUsed) {
  const auto expected = tokens_in("a.txt", "NaN \\ud800 😀");
  for (const char* value : {"NaN", "[-Infinity,Infinity]", R"({"a":NaN})", "1e999", R"("\ud83d")",
                            R"("\uDC00 b")", "\"caf\xe9\"", "{\"\xff\": NaN}", "null"}) {
    EXPECT_EQ(
        tokens_in("a.jsonl", concat(R"({"text": "NaN \\ud800 \ud83d\ude00", "x":)", value, "}")),
        expected)
        << value;
  }
}

TEST_F(JsonFiles, NullIsTheSameAsAnAbsentKey) {
  EXPECT_EQ(tokens_in("a.jsonl", R"({"prompt": null, "text": "a", "images": null})"),
            tokens_in("a.txt", "a"));
}

TEST_F(JsonFiles, IdsMayHaveADecimalPoint) {
  EXPECT_THAT(tokens_in("a.jsonl", R"({"text": [7.0, 1e2]})"), testing::ElementsAre(7, 100));
  EXPECT_THAT([&] { open(R"({"text": [7.5]})"); }, is_refused_with("7.5, which is not a token id"));
}

TEST_F(JsonFiles, LinesThatEndInACarriageReturnAloneAreRefusedByCause) {
  EXPECT_THAT([&] { open("{\"text\": \"a\"}\r{\"text\": \"b\"}\r"); }, is_refused_with("CR alone"));
}

TEST_F(JsonFiles, JoinedFilesMayHaveSeveralByteOrderMarks) {
  const std::string mark = "\xEF\xBB\xBF";
  EXPECT_EQ(open(mark + good_rows(2) + mark + "\r\n" + mark + good_rows(1)).malformed_rows(), 0);
}

TEST_F(JsonFiles, AMalformedRowIsLeftOutAndNamedWithItsCause) {
  using std::operator""s;
  const auto clean = open(good_rows(2)).fingerprints();
  for (const auto& [row, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"({"body": "a"})", R"(it has no "text")"},
           {R"({"text": null})", R"(its "text" is null)"},
           {R"({"text": NaN})", R"("text" is NaN)"},
           {R"({"text": [1, -Infinity]})", R"("text" holds Infinity)"},
           {R"({"text": "a\ud83d"})", R"("text" is a string with half of a surrogate pair)"},
           {"{\"text\": \"caf\xe9\"}", R"("text" is a string that is not UTF-8)"},
           {R"({"text": "a)", "its JSON is cut short"},
           {R"({"text": nan})", "it is not valid JSON, at its byte 11"},
           {"{\"text\": \"a\"}\0{}"s, "it has a zero byte"},
           {"7", "it is 7, not an object"},
           {R"({"messages": [{"role": "user"}]})", "it is a conversation"},
           {R"({"text": [1]})", "either every row has strings"},
           {R"({"prompt": "a", "text": "b"})", R"(either every row has "prompt")"}}) {
    const Dataset data = open(good_rows(2) + "\n" + row);
    EXPECT_EQ(data.fingerprints(), clean) << row;
    EXPECT_EQ(data.malformed_rows(), 1) << row;
    EXPECT_THAT(warnings_of(data), HasSubstr("a.jsonl, line 4: " + cause));
    const std::string twice = good_rows(2) + row + "\n" + row;
    EXPECT_THAT([&] { open(twice); }, is_refused_with("line 3: " + cause));
  }
  EXPECT_EQ(open("oops\n" + good_rows(2)).fingerprints(), clean);
  EXPECT_THAT([&] { open("oops\n"); }, is_refused_with("line 1: it is not valid JSON"));
}

TEST_F(JsonFiles, OnePercentMayBeMalformedAndFiveAreNamed) {
  std::string seven;
  for (int row = 0; row < 7; ++row) seven += "oops\n";
  const Dataset data = open(seven + good_rows(693));
  EXPECT_EQ(data.malformed_rows(), 7);
  EXPECT_THAT(warnings_of(data), AllOf(HasSubstr("line 5: "), Not(HasSubstr("line 6: ")),
                                       HasSubstr("7 malformed rows")));
  EXPECT_THAT([&] { open(seven + good_rows(692)); },
              is_refused_with("Over 1% of the file's 699 rows"));
}

TEST_F(JsonFiles, MalformedAnswersLeaveThePackingOfTheRestAsItIs) {
  const std::string rows = R"({"prompt": "a", "text": "b"})"
                           "\n"
                           R"({"prompt": "c", "text": "d"})";
  const Batch clean = open(rows).training_batch({0, 2});
  EXPECT_EQ(open(R"({"prompt": "a", "text": null})" + ("\n" + rows)).training_batch({0, 2}).targets,
            clean.targets);
}

TEST_F(JsonFiles, NoKeyIsPassedOverWithoutAWord) {
  EXPECT_EQ(warnings_of(open(R"({"text": "abcd", "label": null, "images": [], "url": ""})")), "");
  EXPECT_THAT(
      warnings_of(open(good_rows(3) + R"({"text": "a", "label": 0, "messages": [1], "a\nb": 1})")),
      HasSubstr(R"("a\nb", "label" (see model.heads.classes), "messages")"));
  EXPECT_THAT(warnings_of(open(R"({"prompt": "a", "text": "b", "image": "a.jpg"})")),
              HasSubstr(R"("image" (see model.image.fusion))"));
  const std::string answer = R"({"prompt": "a", "text": "b"})";
  for (const char* media : {R"("image": "a.jpg")", R"("images": ["a.jpg"])", R"("audio": "a")"}) {
    EXPECT_THAT(
        [&] { open(concat(answer, "\n", R"({"prompt": "<image>", "text": "b", )", media, "}")); },
        is_refused_with("but the model reads only text"));
  }
}

}  // namespace
}  // namespace moiety::test
