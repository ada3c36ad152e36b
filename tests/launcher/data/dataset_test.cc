#include <numeric>
#include <set>

#include "launcher/data/dataset.h"
#include "launcher/data/order.h"
#include "tests/support/data_files.h"
#include "tests/support/rig.h"

namespace moiety::test {
namespace {

using testing::ElementsAre;

TEST(Text, IsItsBytesAndThenTheEndOfTheDocument) {
  EXPECT_THAT(tokens_in("a.txt", "é\n"), ElementsAre(0xc3, 0xa9, '\n', 256));
  EXPECT_EQ(tokens_in("a.txt",
                      "\xEF\xBB\xBF"
                      "a\r\n\r\nb"),
            tokens_in("a.txt", "a\n\nb"));
}

TEST(Text, BinaryAndEmptyFilesAreRefused) {
  EXPECT_THAT([] { tokens_in("a.dat", std::string("a\0b", 3)); }, is_refused_with("a.dat"));
  EXPECT_THAT([] { tokens_in("a.txt", ""); }, is_refused_with("a.txt is empty"));
}

TEST(Npy, ReadsEveryIntegerType) {
  const auto read = [](const char* type, const auto& values) {
    return tokens_in("a.npy", npy_file(type, "2,", bytes_of(values)));
  };
  EXPECT_THAT(read("|u1", std::vector<uint8_t>{1, 255}), ElementsAre(1, 255));
  EXPECT_THAT(read("<u2", std::vector<uint16_t>{1, 65535}), ElementsAre(1, 65535));
  EXPECT_THAT(read(">u2", std::vector<uint16_t>{0x0100, 0x0201}), ElementsAre(1, 258));
  EXPECT_THAT(read("<i4", std::vector<int32_t>{65536, 151935}), ElementsAre(65536, 151935));
  EXPECT_THAT(read("<i8", std::vector<int64_t>{0, 7}), ElementsAre(0, 7));
  EXPECT_THAT([&] { read("<i2", std::vector<int16_t>{0, -3}); },
              is_refused_with("offset 1 has id -3"));
  EXPECT_THAT([&] { read("<i8", std::vector<int64_t>{int64_t{1} << 32, 0}); },
              is_refused_with("id 4294967296"));
}

TEST(Npy, RefusesWhatIsNotAWholeListOfIds) {
  const std::string data(16, 1);
  EXPECT_THAT([&] { tokens_in("a.npy", npy_file("<f4", "4,", data)); }, is_refused_with("<f4"));
  EXPECT_THAT([&] { tokens_in("a.npy", npy_file("<i4", "2, 2", data)); },
              is_refused_with("one dimension"));
  EXPECT_THAT([&] { tokens_in("a.npy", npy_file("<i4", "5,", data)); },
              is_refused_with("truncated"));
  EXPECT_THAT([&] { tokens_in("a.npy", "just some text"); }, is_refused_with("not a .npy file"));
}

TEST(Order, ShufflingVisitsEachSampleOnce) {
  for (const int64_t count : {1, 2, 3, 16, 17, 1000}) {
    std::set<int64_t> seen;
    for (int64_t index = 0; index < count; ++index) seen.insert(permuted(index, count, 5));
    EXPECT_EQ(std::ssize(seen), count);
    EXPECT_EQ(*seen.rbegin(), count - 1);
  }
}

TEST(Order, AMixtureKeepsItsProportionsAndSkipsNothing) {
  const std::vector<double> weights{1, 2.5, 0.5};
  std::array<int64_t, 3> drawn{};
  for (int64_t number = 0; number < 800; ++number) {
    const Draw draw = draw_from_mixture(number, weights);
    ASSERT_EQ(draw.number, drawn.at(draw.source)++);
  }
  EXPECT_THAT(drawn, ElementsAre(200, 500, 100));
}

Batch counting_batch(Range numbers, std::vector<std::string> settings) {
  const TempFolder folder;
  std::vector<int32_t> ids(36);
  std::iota(ids.begin(), ids.end(), 0);
  settings.push_back("data.train.path=" +
                     folder.write("ids.npy", npy_file("<i4", "36,", bytes_of(ids))));
  settings.emplace_back("data.sequence_length=3");
  const config::Run run = small_run(settings);
  return Dataset(run.data().train(), run).training_batch(numbers);
}

TEST(Dataset, SamplesOverlapByOneTokenAndWrapAround) {
  const Batch batch = counting_batch({10, 12}, {"data.shuffle=false"});
  EXPECT_THAT(batch.tokens, ElementsAre(30, 31, 32, 0, 1, 2));
  EXPECT_THAT(batch.targets, ElementsAre(31, 32, 33, 1, 2, 3));
}

TEST(Dataset, EachSeedAndEachPassHasItsOwnOrder) {
  const std::vector<int32_t> first = counting_batch({0, 11}, {}).tokens;
  const std::vector<int32_t> second = counting_batch({11, 22}, {}).tokens;
  EXPECT_NE(first, second);
  EXPECT_THAT(second, testing::UnorderedElementsAreArray(first));
  EXPECT_NE(first, counting_batch({0, 11}, {"seed=2"}).tokens);
}

}  // namespace
}  // namespace moiety::test
