#include "launcher/checkpoint/state_writer.h"

#include <sys/mman.h>

#include <algorithm>
#include <deque>

#include "launcher/checkpoint/checksums.h"
#include "launcher/checkpoint/shared_files.h"
#include "runtime/io/float_formats.h"

namespace moiety {

// One of the files, open for this rank.
class StateWriter::PartFile {
 public:
  PartFile(const StateWriter& writer, size_t part, const std::filesystem::path& folder,
           Written& written)
      : layout_(writer.layouts_[part]),
        written_(written),
        checksums_(written.files.emplace_back(
            blank_checksums(file_name_of(writer.parts_[part]), layout_.bytes))),
        file_(open_shared_file(folder / checksums_.name(), writer.rank_)) {
    if (writer.rank_ != 0) return;
    file_->expect_size(layout_.bytes);
    write_bytes(0, layout_.header);
  }

  void write(int64_t offset, std::span<const float> values) {
    constexpr size_t kCachedValues = 1 << 17;  // to check, sum and write them from the cache
    for (size_t first = 0; first < values.size(); first += kCachedValues) {
      const auto part = values.subspan(first, std::min(kCachedValues, values.size() - first));
      if (!all_finite(part)) {
        fail(key_at(offset), " in ", checksums_.name(),
             " is not finite. Try a lower optimizer.learning_rate");
      }
      write_bytes(offset + static_cast<int64_t>(first * sizeof(float)),
                  {reinterpret_cast<const char*>(part.data()), part.size_bytes()});
    }
  }

  // A piece at a time, since fresh host memory for a whole tensor takes longer than the disk.
  void write(int64_t offset, const Tensor& values) {
    constexpr int64_t kPiece = 1 << 18;
    piece_.resize(kPiece);
    for (int64_t first = 0; first < values.size(); first += kPiece) {
      const Tensor part = values.elements({first, smaller(first + kPiece, values.size())});
      part.device().download_settled(piece_.data(), part.data<float>(), part.bytes());
      write(offset + first * size_of(DType::kF32), std::span(piece_).first(part.size()));
    }
  }

  void sync() { file_->sync(); }

 private:
  void write_bytes(int64_t offset, std::string_view bytes) {
    add_to_checksums(offset, bytes, checksums_);
    file_->write_at(offset, bytes);
    written_.bytes += std::ssize(bytes);
  }

  std::string key_at(int64_t offset) const {
    const auto holds_offset = [&](const auto& entry) {
      return entry.second.bytes.begin <= offset && offset < entry.second.bytes.end;
    };
    return std::ranges::find_if(layout_.tensors, holds_offset)->first;
  }

  const Layout& layout_;
  Written& written_;
  checkpoint::File& checksums_;
  std::unique_ptr<OutputFile> file_;
  std::vector<float> piece_;
};

// The layout is made anew for each save, since a training stage changes which parameters have
// optimizer state.
void StateWriter::lay_out() {
  for (size_t part = 0; part < parts_.size(); ++part) {
    Layout& layout = layouts_[part];
    layout.tensors = stored_tensors_of(optimizer_.experts().store(), [&](const Parameter& each) {
      return optimizer_.has_part(each, parts_[part]);
    });
    layout.header = lay_out_safetensors(layout.tensors);
    layout.bytes = std::ssize(layout.header);
    for (const auto& [key, tensor] : layout.tensors) layout.bytes += tensor.bytes.size();
  }
}

std::map<int64_t, Tensor> StateWriter::by_offset(size_t part) const {
  std::map<int64_t, Tensor> values;
  for (const Slice& slice : optimizer_.slices(parts_[part])) {
    if (slice.data.size() > 0)
      values.emplace(bytes_of_slice(layouts_[part].tensors, slice).begin, slice.data);
  }
  return values;
}

StateWriter::Written StateWriter::write(const std::filesystem::path& folder) {
  lay_out();
  make_shared_folder(folder, layouts_.front().bytes);
  Written written;
  std::deque<PartFile> files;  // synced last, so that the disk works on one while we fill the next
  for (size_t part = 0; part < parts_.size(); ++part) {
    PartFile& file = files.emplace_back(*this, part, folder, written);
    for (const auto& [offset, values] : by_offset(part)) file.write(offset, values);
  }
  for (PartFile& file : files) file.sync();
  return written;
}

std::function<StateWriter::Written()> StateWriter::copy(const std::filesystem::path& folder) {
  lay_out();
  reserve(bytes_to_save());
  std::vector<std::vector<std::pair<int64_t, std::span<const float>>>> pieces(parts_.size());
  char* next = copy_.get();
  for (size_t part = 0; part < parts_.size(); ++part) {
    for (const auto& [offset, data] : by_offset(part)) {
      pieces[part].emplace_back(offset, std::span(reinterpret_cast<const float*>(next),
                                                  static_cast<size_t>(data.size())));
      data.device().compute().download(next, data.raw(), data.bytes());
      next += data.bytes();
    }
  }
  return [this, folder, pieces = std::move(pieces)] {
    make_shared_folder(folder, layouts_.front().bytes);
    Written written;
    for (size_t part = 0; part < parts_.size(); ++part) {
      PartFile file(*this, part, folder, written);
      for (const auto& [offset, values] : pieces[part]) file.write(offset, values);
      file.sync();
    }
    return written;
  };
}

int64_t StateWriter::bytes_to_save() const {
  int64_t bytes = 0;
  for (const std::string& part : parts_) {
    for (const Slice& slice : optimizer_.slices(part)) bytes += slice.data.bytes();
  }
  return bytes;
}

void StateWriter::prepare_to_copy() {
  const int64_t bytes = bytes_to_save();
  reserve(bytes);
  touching_ =
      std::async(std::launch::async, [copy = copy_, bytes] { memset(copy.get(), 0, bytes); });
}

void StateWriter::reserve(int64_t bytes) {
  if (touching_.valid()) touching_.get();
  if (bytes <= copy_bytes_) return;
  bytes += bytes / 4;  // untouched, unless moving experts gives this rank more
  copy_.reset();
  copy_bytes_ = 0;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    fail("out of host memory: asked for ", divide_up(bytes, 1 << 20),
         " MiB for a copy of the state. Set checkpoint.background=false");
  }
  madvise(start, bytes, MADV_HUGEPAGE);
  copy_ = {static_cast<char*>(start), [bytes](char* memory) { munmap(memory, bytes); }};
  copy_bytes_ = bytes;
}

}  // namespace moiety
