#include "launcher/data/token_array.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "runtime/base/error.h"

namespace moiety {
namespace {

constexpr std::string_view kMegatronMagic{"MMIDIDX\0\0", 9};

// After the header come the sequences' int32 lengths, their int64 byte offsets, the int64 number of
// each document's first sequence, and perhaps a byte for each sequence's mode, which is 0 for text.
class MegatronIndex {
 public:
  explicit MegatronIndex(DataFile file) : file_(std::move(file)) {
    const uint64_t size = file_.bytes.size();
    if (!kMegatronMagic.starts_with(file_.bytes.substr(0, kMegatronMagic.size()))) {
      refuse(file_.name, " is not a Megatron index");
    }
    if (size < kHeaderBytes) refuse(file_.name, " is truncated in its header");
    if (const auto version = file_.value_at<uint64_t>(9); version != 1) {
      refuse(file_.name, " is a Megatron index of version ", version, ", not 1");
    }
    type_ = type_of(file_.value_at<uint8_t>(17));
    const auto sequences = file_.value_at<uint64_t>(18);
    const auto documents = file_.value_at<uint64_t>(26);
    const uint64_t needed = kHeaderBytes + 12 * sequences + 8 * documents;
    if (sequences > size || documents > size || needed > size) {
      refuse(file_.name, " is truncated: ", size, " bytes cannot hold its ", sequences,
             " sequences");
    }
    if (size != needed && size != needed + sequences) {
      refuse(file_.name, " has ", size - needed, " bytes after its end");
    }
    if (sequences == 0) refuse(file_.name, " is empty: it lists no sequences");
    sequences_ = static_cast<int64_t>(sequences);
    documents_ = static_cast<int64_t>(documents);
    if (const size_t other = file_.bytes.find_first_not_of('\0', needed); other < size) {
      refuse(file_.name, " is a multimodal Megatron index: sequence ", other - needed,
             " is not text. Give images and clips as JSONL rows or WebDataset shards");
    }
    check_some_offsets();
  }

  const DataFile& file() const { return file_; }
  IdType type() const { return type_; }
  int64_t tokens() const { return end_of(sequences_ - 1); }

  std::string fault_of_documents() const {
    const Range covered =
        documents_ == 0 ? Range{} : Range{first_sequence_of(0), first_sequence_of(documents_ - 1)};
    if (covered.begin == 0 && covered.end == sequences_) return "";
    return concat(file_.name, " is damaged: its documents run from sequence ", covered.begin,
                  " to ", covered.end, ", but it has ", sequences_);
  }

  std::vector<int64_t> document_starts(Range offsets) const {
    // The search is over numbers, since no iterator may point into the unaligned arrays.
    const int64_t first = *std::ranges::partition_point(
        std::views::iota(int64_t{0}, documents_),
        [&](int64_t document) { return start_of_document(document) < offsets.begin; });
    std::vector<int64_t> starts;
    for (int64_t document = first; document < documents_; ++document) {
      const int64_t start = start_of_document(document);
      if (start >= offsets.end) break;
      if (start < (starts.empty() ? offsets.begin : starts.back())) damaged("document", document);
      if (starts.empty() || start > starts.back()) starts.push_back(start);
    }
    return starts;
  }

 private:
  static constexpr int64_t kHeaderBytes = 34;
  static constexpr int64_t kOffsetsChecked = 16;

  IdType type_of(int code) const {
    const std::map<int, IdType> types{{1, {1, false}}, {2, {1, true}}, {3, {2, true}},
                                      {4, {4, true}},  {5, {8, true}}, {8, {2, false}}};
    if (types.contains(code)) return types.at(code);
    refuse(file_.name, " has type code ", code, ", but token ids must be integers");
  }

  [[noreturn]] void damaged(const char* entry, int64_t number) const {
    refuse(file_.name, " is damaged: ", entry, " ", number, " is out of place");
  }

  int64_t first_sequence_of(int64_t document) const {
    return file_.value_at<int64_t>(kHeaderBytes + 12 * sequences_ + 8 * document);
  }

  // This and the next two are offsets in tokens.
  int64_t start_of(int64_t sequence) const {
    const auto offset = file_.value_at<int64_t>(kHeaderBytes + 4 * sequences_ + 8 * sequence);
    if (offset < 0 || offset > INT64_MAX / 2 || offset % type_.width != 0) {
      damaged("sequence", sequence);
    }
    return offset / type_.width;
  }

  int64_t end_of(int64_t sequence) const {
    const auto length = file_.value_at<int32_t>(kHeaderBytes + 4 * sequence);
    if (length < 0) damaged("sequence", sequence);
    return start_of(sequence) + length;
  }

  int64_t start_of_document(int64_t document) const {
    const int64_t sequence = first_sequence_of(document);
    if (sequence < 0 || sequence > sequences_) damaged("document", document);
    return sequence == sequences_ ? tokens() : start_of(sequence);
  }

  // The ids are read as one run, which is right only if each sequence follows the one before.
  void check_some_offsets() const {
    if (start_of(0) != 0) damaged("sequence", 0);
    const int64_t stride = divide_up(sequences_, kOffsetsChecked);
    for (int64_t sequence = sequences_ - 1; sequence > 0; sequence -= stride) {
      if (start_of(sequence) != end_of(sequence - 1)) damaged("sequence", sequence);
    }
  }

  DataFile file_;
  IdType type_{};
  int64_t sequences_ = 0;
  int64_t documents_ = 0;
};

class MegatronSource final : public TokenArray {
 public:
  MegatronSource(const DataFile& ids, MegatronIndex index)
      : TokenArray(ids, 0, index.type(), index.tokens()), index_(std::move(index)) {}

  bool has_documents() const override { return true; }
  std::string fault_of_documents() const override {
    return index_.file().reading([&] { return index_.fault_of_documents(); });
  }
  std::vector<int64_t> document_starts(Range offsets) const override {
    return index_.file().reading([&] { return index_.document_starts(offsets); });
  }

 private:
  MegatronIndex index_;
};

}  // namespace

std::unique_ptr<TokenArray> open_megatron(const DataFile& ids, const DataFile& index) {
  return index.reading([&] { return std::make_unique<MegatronSource>(ids, MegatronIndex(index)); });
}

}  // namespace moiety
