#include "model/hf/config.h"
#include "runtime/base/random.h"
#include "runtime/io/safetensors_header.h"
#include "tests/support/files.h"
#include "tests/support/rig.h"

namespace moiety::test {
namespace {

// Each damaged copy must be read, or refused by name. Both must happen.
void expect_damage_is_handled(const std::string& sound, const auto& parse) {
  constexpr std::string_view kLetters = "0123456789-.e\"[]{},: /nt\xff";
  int refused = 0;
  constexpr int kCopies = 400;
  for (uint64_t seed = 0; seed < kCopies; ++seed) {
    std::string text = sound;
    for (uint64_t edit = 0; edit <= seed % 2; ++edit) {
      text[random_bits(seed, 2 * edit) % text.size()] =
          kLetters[random_bits(seed, 2 * edit + 1) % kLetters.size()];
    }
    try {
      parse(text, "damaged");
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), testing::StartsWith("damaged")) << text;
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kCopies);
}

TEST(HfParsers, ADamagedConfigIsReadOrRefused) {
  expect_damage_is_handled(write_hf_config(small_run().model(), *find_hf_family("qwen2_moe")),
                           [](const auto& text, const char* name) { parse_hf_config(text, name); });
}

TEST(HfParsers, ADamagedIndexNeverPointsOutsideItsFolder) {
  expect_damage_is_handled(
      R"({"metadata": {}, "weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})",
      [](const auto& text, const char* name) {
        for (const auto& [tensor, file] : parse_weight_index(text, name)) {
          EXPECT_FALSE(std::filesystem::path(file).has_parent_path()) << file;
        }
      });
}

TEST(HfParsers, ADamagedHeaderNeverPointsOutsideItsFile) {
  StoredTensors tensors{{"a", {"F32", {3, 2}}}, {"b", {"BF16", {5}}}, {"c", {"F16", {0, 4}}}};
  expect_damage_is_handled(lay_out_safetensors(tensors) + std::string(34, 'x'),
                           [](const auto& text, const char* name) {
                             for (const auto& [key, tensor] : parse_safetensors(text, name)) {
                               EXPECT_GE(tensor.bytes.begin, 8);
                               EXPECT_LE(tensor.bytes.end, std::ssize(text));
                             }
                           });
}

TEST(HfParsers, DeepNestingIsRefused) {
  const std::string text =
      R"({"a": )" + std::string(1 << 20, '[') + std::string(1 << 20, ']') + "}";
  EXPECT_THAT([&] { parse_hf_config(text, "deep"); }, is_refused_with("nested too deeply"));
}

}  // namespace
}  // namespace moiety::test
