#include "launcher/hf/quantization.h"

#include "launcher/hf/weight_files.h"
#include "runtime/base/random.h"
#include "tests/support/devices.h"
#include "tests/support/files.h"

namespace moiety::test {
namespace {

TEST(Quantization, CodesHaveTheirFormatsValues) {
  const auto fp8 = values_of_codes(CodeFormat::kE4M3);
  EXPECT_EQ(fp8[0x01], 0x1p-9F);
  EXPECT_EQ(fp8[0x38], 1);
  EXPECT_EQ(fp8[0xfe], -448);
  EXPECT_TRUE(std::isnan(fp8[0x7f]));
  EXPECT_THAT(values_of_codes(CodeFormat::kE2M1).first(10),
              testing::ElementsAre(0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5));
}

// Odd widths make blocks begin and end inside a byte.
TEST(Quantization, AnyRangeOfFourBitCodesIsDecoded) {
  constexpr int64_t kWidth = 11;
  constexpr int64_t kSize = 2 * kWidth;
  for (const CodeFormat codes : {CodeFormat::kE2M1, CodeFormat::kInt4}) {
    QuantizedRows rows{{codes, 1, 5}, kWidth, {}, {1, 2, 3, 4, 5, 6}};
    for (int i = 0; i < 12; ++i) rows.codes += static_cast<char>(random_bits(2, i));
    std::vector<float> expected;
    for (int64_t row = 0; row < 2; ++row) {
      for (int64_t column = 0; column < kWidth; ++column) {
        const auto byte = static_cast<uint8_t>(rows.codes[row * 6 + column / 2]);
        expected.push_back(rows.scales[row * 3 + column / 5] *
                           values_of_codes(codes)[column % 2 == 0 ? byte % 16 : byte / 16]);
      }
    }
    for (int64_t begin = 0; begin < kSize; ++begin) {
      for (int64_t size = 0; begin + size <= kSize; ++size) {
        std::vector<float> decoded(size);
        rows.decode(begin, decoded);
        EXPECT_THAT(decoded, testing::ElementsAreArray(std::span(expected).subspan(begin, size)));
      }
    }
  }
}

// A matrix of ours whose rows are those of the second of two, in reverse. Blocks fit neither side.
TEST(Quantization, AnyRangeAndAnyRowsOfAReorderedMatrixHaveTheirBlocksScale) {
  constexpr int64_t kRows = 5;
  constexpr int64_t kWidth = 7;
  constexpr int64_t kSize = kRows * kWidth;
  StoredTensors tensors{{"w", {"F8_E4M3", {2, kRows, kWidth}}}, {"w_scale_inv", {"U8", {2, 3, 3}}}};
  std::string codes;
  std::string scales;
  for (int64_t i = 0; i < 2 * kSize; ++i) codes += static_cast<char>(random_bits(1, i) % 127);
  for (int i = 0; i < 18; ++i) scales += static_cast<char>(100 + i);
  const TempFolder folder;
  folder.write(kSingleWeightFile, lay_out_safetensors(tensors) + codes + scales);
  WeightFiles files(folder.path(), BlockFormat{CodeFormat::kE4M3, 2, 3});
  const HfTensor tensor{"w", {2, kRows, kWidth}, {0, kSize}, kSize, {}, {4, 3, 2, 1, 0}};
  const WeightFiles::Source source = files.match({"ours", {kRows, kWidth}, 1, {tensor}});

  std::vector<float> expected;
  for (int row = kRows - 1; row >= 0; --row) {
    for (int column = 0; column < kWidth; ++column) {
      const auto code = static_cast<uint8_t>(codes[kSize + row * kWidth + column]);
      expected.push_back(std::ldexp(values_of_codes(CodeFormat::kE4M3)[code],
                                    109 + row / 2 * 3 + column / 3 - 127));
    }
  }
  cpu::CpuDevice device;
  for (int64_t begin = 0; begin < kSize - 9; ++begin) {
    const auto wanted = testing::ElementsAreArray(std::span(expected).subspan(begin, 9));
    const Tensor part(device, DType::kF32, {9});
    source.read_into(part, {begin, begin + 9});
    EXPECT_THAT(download(part), wanted);
    const auto rows = files.quantized_rows("ours", {begin / kWidth, kRows});
    if (!rows) FAIL();
    std::vector<float> decoded(9);
    rows->decode(begin % kWidth, decoded);
    EXPECT_THAT(decoded, wanted);
  }
}

TEST(Quantization, AMalformedConfigIsRefusedByName) {
  for (const char* text : {"3", "[]", R"({"load_in_4bit": true})", R"({"quant_method": "awq"})",
                           R"({"quant_method": "fp8", "weight_block_size": [128]})",
                           R"({"quant_method": "compressed-tensors", "format": "pack-quantized"})",
                           R"({"quant_method": "compressed-tensors", "format": "pack-quantized",
            "config_groups": {"a": {"weights": null}}})"}) {
    const nlohmann::json config{{"quantization_config", nlohmann::json::parse(text)}};
    EXPECT_THAT([&] { read_quantization(config, "named"); }, is_refused_with("named")) << text;
  }
}

}  // namespace
}  // namespace moiety::test
