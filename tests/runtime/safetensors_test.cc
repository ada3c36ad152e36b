#include "runtime/io/safetensors.h"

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

}  // namespace
}  // namespace moiety::test
