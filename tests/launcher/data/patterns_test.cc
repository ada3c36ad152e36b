// Finding a source's files, telling what they are, and noticing if they change.
#include <fstream>

#include "launcher/data/patterns.h"
#include "tests/support/data_files.h"

namespace moiety::test {
namespace {

using testing::ElementsAre;

class DataFiles : public testing::Test {
 protected:
  std::vector<std::string> named_by(const std::string& pattern) const {
    std::vector<std::string> names;
    for (const auto& path : files_named_by(folder / pattern)) {
      names.push_back(path.lexically_relative(folder.path()));
    }
    return names;
  }

  TempFolder folder;
};

TEST_F(DataFiles, BracesListNamesAndRangesOfWhichEachMustBeThere) {
  for (const char* name : {"s-08.tar", "s-09.tar", "s-10.tar", "a.txt", "m1.bin", "m2.bin"}) {
    folder.write(name, "x");
  }
  EXPECT_THAT(named_by("s-{08..10}.tar"), ElementsAre("s-08.tar", "s-09.tar", "s-10.tar"));
  EXPECT_THAT(named_by("s-{10..08..2}.tar"), ElementsAre("s-08.tar", "s-10.tar"));
  EXPECT_THAT(named_by("{a.*,s-0{8..9}.tar}"), ElementsAre("a.txt", "s-08.tar", "s-09.tar"));
  EXPECT_THAT(named_by("m{1,2}"), ElementsAre("m1.bin", "m2.bin"));
  EXPECT_THAT(named_by("*.{txt,md}"), ElementsAre("a.txt"));
  EXPECT_THAT([&] { named_by("s-{08..12}.tar"); },
              AllOf(is_refused_with("s-11.tar, which"), is_refused_with("nor 1 more")));
  EXPECT_THAT([&] { named_by("{a,b}.*"); }, is_refused_with("/b.*, which"));
  EXPECT_THAT([&] { named_by("s-{0..99999999999}.tar"); }, is_refused_with("over 1000000 names"));
}

TEST_F(DataFiles, TwoStarsStandForAnyNumberOfFolders) {
  std::filesystem::create_directories(folder / "b/c");
  for (const char* name : {"a.txt", "b/b.txt", "b/c/c.txt", "b/c/c.md"}) folder.write(name, "x");
  EXPECT_THAT(named_by("**/*.txt"), ElementsAre("a.txt", "b/b.txt", "b/c/c.txt"));
}

TEST_F(DataFiles, PackedFilesAreKnownByTheirContentsAndTheErrorSaysWhatToRun) {
  using std::operator""s;
  const std::string quoted = "'" + folder / R"(it'\''s')";
  const std::string tokenize = "moiety-tokenize " + quoted + " --tokenizer TOKENIZER_FOLDER";
  for (const auto& [start, advice] : std::vector<std::pair<std::string, std::string>>{
           {"\x1f\x8b\x08", "gzip -dk " + quoted},
           {"\x28\xb5\x2f\xfd", "zstd -d " + quoted},
           {"\x50\x2a\x4d\x18", "zstd -d " + quoted},
           {"\xfd\x37zXZ\0"s, "xz -dk " + quoted},
           {"BZh91AY&SY", "bzip2 -dk " + quoted},
           {"PK\x03\x04", "unzip " + quoted},
           {"PAR1\x15", tokenize},
           {"ARROW1\0\0"s, tokenize},
           {packed_ids({-1, 0xe8, 0x10}, 4), tokenize}}) {
    const std::string path = folder.write("it's", start + std::string(64 - start.size(), 'a'));
    EXPECT_THAT([&] { dataset_of(path); }, is_refused_with(advice));
    EXPECT_THAT([&] { dataset_of(path, {"data.train.type=UINT8"}); }, is_refused_with(advice));
  }
  folder.write("state.json", "{}");
  folder.write("dataset_info.json", "{}");
  EXPECT_THAT([&] { dataset_of(folder.path(), {"data.train.text_field=body"}); },
              AllOf(is_refused_with("Arrow"), is_refused_with("--text-field 'body'")));
  EXPECT_THAT([&] { dataset_of(folder.write("a.jsonl", "\xff\xfe{\0}\0"s)); },
              is_refused_with("UTF-16"));
}

TEST_F(DataFiles, AMegatronIndexMustCoverItsSequencesAndHoldOnlyText) {
  folder.write("m.bin", packed_ids({1, 2, 3, 4, 5, 6}, 2));
  const auto open = [&](const Ids& documents, const std::string& modes, const char* isolate) {
    folder.write("m.idx", megatron_index(8, 2, {2, 2, 2}, documents) + modes);
    return dataset_of(folder / "m", {concat("data.isolate_documents=", isolate)});
  };
  for (const Ids& documents : {Ids{0, 1, 2}, Ids{1, 3}, Ids{}}) {
    EXPECT_THAT([&] { open(documents, "", "true"); }, is_refused_with("m.idx is damaged"));
    EXPECT_THAT(warnings_of(open(documents, "", "false")), testing::HasSubstr("m.idx is damaged"));
  }
  EXPECT_EQ(warnings_of(open({0, 3}, {0, 0, 0}, "true")), "");
  EXPECT_THAT([&] { open({0, 3}, {0, 1, 0}, "false"); },
              is_refused_with("multimodal Megatron index: sequence 1"));
}

TEST_F(DataFiles, AFileThatChangesInUseIsRefusedByName) {
  namespace fs = std::filesystem;
  using Change = std::function<void(const std::string&)>;
  const std::vector<std::pair<Change, std::string>> changes{
      {[](const std::string& path) { fs::resize_file(path, 0); }, "cut short"},
      {[](const std::string& path) { fs::resize_file(path, fs::file_size(path) - 1); },
       "cut short"},
      {[](const std::string& path) { std::fstream(path) << 'x'; }, "written to"},
      {[](const std::string& path) { fs::remove(path); }, "moved or removed"},
      {[&](const std::string& path) { fs::rename(folder.write("new", "x"), path); }, "replaced"}};
  const std::vector<std::pair<std::string, std::string>> files{
      {"a.txt", "some words"},
      {"crlf.txt", "some\r\nwords"},
      {"documents.jsonl", R"({"text": "some words"})"},
      {"answers.json", R"([{"prompt": "a", "text": "b"}])"},
      {"m.bin", packed_ids({1, 2, 3, 4}, 2)},
      {"m.idx", megatron_index(8, 2, {4}, {0, 1})}};
  for (const auto& [change, cause] : changes) {
    for (const auto& [name, contents] : files) {
      for (const auto& [each, bytes] : files) folder.write(each, bytes);
      // A file system's clock may not tick between writing a file and changing it.
      fs::last_write_time(folder / name, fs::file_time_type::clock::now() - std::chrono::hours(1));
      const Dataset data = dataset_of(folder / name, {"data.isolate_documents=true"});
      EXPECT_EQ(data.training_batch({0, 1}).lengths.size(), 1);
      change(folder / name);
      EXPECT_THAT([&] { data.training_batch({0, 1}); },
                  is_refused_with(concat(name, " changed while it was in use: it was ", cause)));
    }
  }
}

// Linux allows a process 65,530 mappings by default.
TEST_F(DataFiles, ALargerNumberOfFilesThanCanBeMappedIsRead) {
  folder.write("a.txt", "ab");
  for (int link = 1; link <= 260; ++link) {
    std::filesystem::create_directory_symlink(".", folder / std::to_string(link));
  }
  const Dataset data = dataset_of(folder / "{1..260}/{1..260}/a.txt");
  ASSERT_EQ(data.samples(), 260 * 260 - 1);
  EXPECT_THAT(data.training_batch({data.samples() - 1, data.samples()}).tokens,
              ElementsAre('a', 'b', 256));
}

}  // namespace
}  // namespace moiety::test
