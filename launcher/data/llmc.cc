#include "launcher/data/token_array.h"

#include "runtime/base/error.h"

namespace moiety {
namespace {

constexpr int32_t kLlmcUint16 = 20240520;
constexpr int32_t kLlmcUint32 = 20240801;
constexpr int64_t kLlmcHeaderBytes = 1024;

}  // namespace

bool is_llmc_shard(const DataFile& file) {
  return file.bytes.size() >= 4 &&
         (file.value_at<int32_t>(0) == kLlmcUint16 || file.value_at<int32_t>(0) == kLlmcUint32);
}

std::unique_ptr<TokenArray> open_llmc_shard(const DataFile& file) {
  if (std::ssize(file.bytes) < kLlmcHeaderBytes) refuse(file.name, " is truncated in its header");
  const IdType type{file.value_at<int32_t>(0) == kLlmcUint16 ? 2 : 4, false};
  return std::make_unique<TokenArray>(file, kLlmcHeaderBytes, type, file.value_at<uint32_t>(8));
}

}  // namespace moiety
