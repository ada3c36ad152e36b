#include "runtime/io/safetensors.h"

#include <cmath>

#include "runtime/base/random.h"
#include "tests/support/devices.h"
#include "tests/support/files.h"

namespace moiety::test {
namespace {

std::string sample_file() {
  StoredTensors tensors{{"b", {"F32", {2, 2}}}, {"a", {"F32", {1}}}};
  return lay_out_safetensors(tensors) + bytes_of(std::vector<float>{9, 1, 2, 3, 4});
}

TEST(Safetensors, ReadsPartOfATensorAndRefusesAnotherShape) {
  const TempFolder folder;
  const SafetensorsFile file(folder.write("x.safetensors", sample_file()));
  cpu::CpuDevice device;
  const Tensor part(device, DType::kBF16, {2});
  file.read_into(part, "b", {2, 2}, {1, 3});
  EXPECT_THAT(download(part), testing::ElementsAre(2, 3));
  EXPECT_THAT([&] { file.read_into(part, "b", {4}, {1, 3}); }, is_refused_with("b is F32 [2, 2]"));
  EXPECT_THAT([&] { file.read_into(part, "c", {2}, {0, 2}); }, is_refused_with("no tensor c"));
}

TEST(Safetensors, RefusesEveryTruncation) {
  const std::string whole = sample_file();
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT([&] { parse_safetensors(whole.substr(0, size), "cut"); }, is_refused_with("cut"));
  }
}

TEST(Safetensors, NamesWhatIsWrongWithAFile) {
  std::string overlapping = sample_file();
  overlapping.replace(overlapping.find("[4,20]"), 6, "[0,16]");
  EXPECT_THAT([&] { parse_safetensors(overlapping, "x"); }, is_refused_with("overlaps"));
  EXPECT_THAT([] { parse_safetensors("version https://git-lfs.github.com/spec/v1\n", "x"); },
              is_refused_with("git lfs pull"));
}

TEST(Safetensors, AnyRangeOfAnyFormatReadsBackAcrossPieces) {
  constexpr int64_t kSize = 600'011;
  std::vector<float> values(kSize);
  for (int64_t i = 0; i < kSize; ++i) values[i] = static_cast<float>(i % 251);
  const TempFolder folder;
  cpu::CpuDevice device;
  for (const FloatFormat format : {FloatFormat::kF32, FloatFormat::kBF16, FloatFormat::kF16}) {
    StoredTensors tensors{{"a", {stored_name_of(format), {kSize}}}};
    std::string bytes(kSize * bytes_of_one(format), '\0');
    ASSERT_TRUE(encode_floats(format, bytes_of(values), bytes));
    const SafetensorsFile file(
        folder.write(stored_name_of(format), lay_out_safetensors(tensors) + bytes));
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      const uint64_t bits = random_bits(static_cast<uint64_t>(format), size_of(dtype));
      const auto begin = static_cast<int64_t>(bits % 300'000);
      const Tensor part(device, dtype, {kSize - 3 - begin});
      file.read_into(part, "a", {kSize}, {begin, kSize - 3});
      EXPECT_TRUE(
          std::ranges::equal(download(part), std::span(values).subspan(begin, part.size())));
    }
  }
}

// Between each two neighbours, the middle goes to the even one and anything else to the nearer.
TEST(FloatFormats, EveryHalfDecodesToItsValueAndRoundsToNearestEven) {
  const auto value_of = [](int bits) {
    return static_cast<float>(
        std::ldexp(bits % 1024 + (bits < 1024 ? 0 : 1024), std::max(1, bits / 1024) - 25));
  };
  std::vector<float> inputs;
  std::vector<uint16_t> expected;
  for (int bits = 0; bits < 0x7bff; ++bits) {
    float decoded = 0;
    decode_floats(FloatFormat::kF16, bytes_of(std::vector{static_cast<uint16_t>(bits + 0x8000)}),
                  {&decoded, 1});
    ASSERT_EQ(decoded, -value_of(bits));
    const float middle = (value_of(bits) + value_of(bits + 1)) / 2;
    inputs.insert(inputs.end(),
                  {decoded, std::nextafter(middle, 0.0F), middle, std::nextafter(middle, 1e9F)});
    for (const int each : {bits + 0x8000, bits, bits + bits % 2, bits + 1}) {
      expected.push_back(static_cast<uint16_t>(each));
    }
  }
  std::string bytes(2 * inputs.size(), '\0');
  EXPECT_TRUE(encode_floats(FloatFormat::kF16, bytes_of(inputs), bytes));
  EXPECT_TRUE(bytes == bytes_of(expected));
  for (const float beyond : {65520.0F, -1e9F, NAN}) {
    EXPECT_FALSE(encode_floats(FloatFormat::kF16, bytes_of(std::vector{beyond}), bytes));
  }
}

}  // namespace
}  // namespace moiety::test
