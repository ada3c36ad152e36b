#include "runtime/io/safetensors.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "runtime/ops/arithmetic.h"

namespace moiety {
namespace {

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kLargestHeader = 100'000'000;  // the format's own limit

// -1 for an unknown type or an impossible shape.
int64_t byte_count(const StoredTensor& tensor) {
  static const std::map<std::string, int64_t> kSizes{
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1},
      {"U16", 2},  {"I16", 2}, {"F16", 2}, {"BF16", 2},    {"U32", 4},
      {"I32", 4},  {"F32", 4}, {"U64", 8}, {"I64", 8},     {"F64", 8}};
  const auto size = kSizes.find(tensor.dtype);
  if (size == kSizes.end()) return -1;
  int64_t bytes = size->second;
  for (const int64_t extent : tensor.shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) return -1;
  }
  return bytes;
}

}  // namespace

std::string lay_out_safetensors(StoredTensors& tensors) {
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t end = 0;
  for (auto& [key, tensor] : tensors) {
    tensor.bytes = {end, end + byte_count(tensor)};
    end = tensor.bytes.end;
    header[key] = {{"dtype", tensor.dtype},
                   {"shape", tensor.shape},
                   {"data_offsets", {tensor.bytes.begin, tensor.bytes.end}}};
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  for (auto& [key, tensor] : tensors) {
    tensor.bytes = {tensor.bytes.begin + std::ssize(text), tensor.bytes.end + std::ssize(text)};
  }
  return text;
}

StoredTensors parse_safetensors(std::string_view contents, const std::string& name) {
  uint64_t length = 0;
  if (std::ssize(contents) < kLengthBytes) refuse(name, " is too short to be a safetensors file");
  memcpy(&length, contents.data(), kLengthBytes);
  if (length > kLargestHeader || length > contents.size() - kLengthBytes) {
    refuse(name, " is truncated, or is not a safetensors file");
  }
  const int64_t first = kLengthBytes + static_cast<int64_t>(length);
  StoredTensors tensors;
  try {
    const auto header = nlohmann::json::parse(contents.substr(kLengthBytes, length));
    for (const auto& [key, entry] : header.get_ref<const nlohmann::json::object_t&>()) {
      if (key == "__metadata__") continue;
      StoredTensor tensor{entry.at("dtype").get<std::string>(), entry.at("shape").get<Shape>()};
      const auto [begin, end] = entry.at("data_offsets").get<std::pair<int64_t, int64_t>>();
      if (begin < 0 || end < begin || end - begin != byte_count(tensor)) {
        refuse(name, ": the size of ", key, " does not fit its type and shape");
      }
      if (end > std::ssize(contents) - first) refuse(name, " is truncated: it ends inside ", key);
      tensor.bytes = {first + begin, first + end};
      tensors.emplace(key, std::move(tensor));
    }
  } catch (const nlohmann::json::exception& error) {
    refuse(name, " has a damaged header: ", error.what());
  }
  return tensors;
}

void SafetensorsFile::read_into(const Tensor& target, const std::string& key, const Shape& shape,
                                Range elements) const {
  const auto found = tensors_.find(key);
  if (found == tensors_.end()) refuse(file_.path().string(), " has no tensor ", key);
  const StoredTensor& stored = found->second;
  if (stored.shape != shape || stored.dtype != "F32") {
    refuse(file_.path().string(), ": ", key, " is ", stored.dtype, " [",
           absl::StrJoin(stored.shape, ", "), "], but the model needs F32 [",
           absl::StrJoin(shape, ", "), "]");
  }
  const Tensor wide =
      target.dtype() == DType::kF32 ? target : Tensor(target.device(), DType::kF32, target.shape());
  Stream& stream = target.device().compute();
  stream.upload(wide.raw(),
                file_.bytes().data() + stored.bytes.begin + elements.begin * size_of(DType::kF32),
                wide.bytes());
  if (wide.raw() != target.raw()) ops::convert_into(target, wide);
}

}  // namespace moiety
