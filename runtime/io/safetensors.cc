#include "runtime/io/safetensors.h"

#include <sys/mman.h>

#include <array>

#include "absl/strings/str_join.h"
#include "runtime/math/arithmetic.h"

namespace moiety {
namespace {

constexpr int64_t kPieceElements = 1 << 20;  // so that two threads fill different huge pages
constexpr int64_t kBacklogElements = 4 * kPieceElements;

void upload_floats(const Tensor& target, DType dtype, const void* host) {
  const Tensor staged =
      target.dtype() == dtype ? target : Tensor(target.device(), dtype, target.shape());
  target.device().compute().upload(staged.raw(), host, staged.bytes());
  if (staged.raw() != target.raw()) ops::convert_into(target, staged);
}

}  // namespace

const char* stored_name_of(FloatFormat format) {
  return std::array{"F32", "BF16", "F16"}.at(static_cast<size_t>(format));
}

FloatFormat SafetensorsFile::format_of(const std::string& key, const Shape& shape) const {
  const auto found = tensors_.find(key);
  if (found == tensors_.end()) refuse(path().string(), " has no tensor ", key);
  const StoredTensor& stored = found->second;
  if (stored.shape != shape) {
    refuse(path().string(), ": ", key, " is ", stored.dtype, " [",
           absl::StrJoin(stored.shape, ", "), "], but the model needs [",
           absl::StrJoin(shape, ", "), "]");
  }
  for (const FloatFormat format : {FloatFormat::kF32, FloatFormat::kBF16, FloatFormat::kF16}) {
    if (stored.dtype == stored_name_of(format)) return format;
  }
  refuse(path().string(), ": ", key, " is ", stored.dtype, ", but moiety reads F32, F16 and BF16");
}

void SafetensorsFile::stream(const std::string& key, const Shape& shape, Range elements,
                             const std::function<void(std::string_view, Range)>& take) const {
  const int64_t size = bytes_of_one(format_of(key, shape));
  const Range stored = tensors_.at(key).bytes;
  require(elements.begin >= 0 && elements.end * size <= stored.size(), key,
          " was read past its end");
  for (int64_t done = 0; done < elements.size(); done += kPieceElements) {
    const Range piece{done, smaller(done + kPieceElements, elements.size())};
    const std::string_view bytes =
        file_.bytes().substr(stored.begin + (elements.begin + done) * size, piece.size() * size);
    take(bytes, piece);
    // Pages that were read would otherwise count as the process's memory until the file is closed.
    unreleased_ += piece.size();
    if (unreleased_ < kBacklogElements) continue;
    madvise(const_cast<char*>(file_.bytes().data()), file_.bytes().size(), MADV_DONTNEED);
    unreleased_ = 0;
  }
}

void SafetensorsFile::read_into(const Tensor& target, const std::string& key, const Shape& shape,
                                Range elements) const {
  const FloatFormat format = format_of(key, shape);
  std::vector<float> widened;
  stream(key, shape, elements, [&](std::string_view bytes, Range piece) {
    const Tensor part = target.elements(piece);
    if (format == FloatFormat::kF16) {
      widened.resize(piece.size());
      decode_floats(format, bytes, widened);
      upload_floats(part, DType::kF32, widened.data());
    } else {
      upload_floats(part, format == FloatFormat::kF32 ? DType::kF32 : DType::kBF16, bytes.data());
    }
    // A queued upload holds a copy of its bytes, so the queue must not grow with the model.
    unsynchronized_ += piece.size();
    if (unsynchronized_ < kBacklogElements) return;
    target.device().compute().synchronize();
    unsynchronized_ = 0;
  });
}

}  // namespace moiety
