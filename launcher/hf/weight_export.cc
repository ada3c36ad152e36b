#include "launcher/hf/weight_export.h"

#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "launcher/hf/weight_files.h"

namespace moiety {

namespace {

// Each MTP layer's copies of the embedding and the head.
void add_copies(const config::Model& model, const HfFamily& family, const PretrainedFolder* names,
                std::vector<HfPiece>& pieces) {
  const Shape shape{model.vocabulary(), model.width()};
  for (int layer = 0; layer < model.mtp().layers(); ++layer) {
    for (const auto& [key, usual] :
         {std::pair{"embedding", kMtpEmbeddingCopy},
          std::pair{model.tie_embeddings() ? "embedding" : "head", kMtpHeadCopy}}) {
      const std::string name = family.mtp.name_of(model.layers(), layer, usual);
      pieces.push_back({.key = key,
                        .key_shape = shape,
                        .expert = -1,
                        .tensors = {{names == nullptr ? name : names->name_of(name),
                                     shape,
                                     {0, element_count(shape)}}},
                        .mtp_layer = layer});
    }
  }
}

// Writes consecutive numbers of the tensor `name`, which starts at `offset`.
struct NumberWriter {
  const std::string& name;
  FloatFormat format;
  OutputFile& file;
  int64_t offset;
  std::string encoded = {};

  void write(int64_t first, std::string_view fp32_bytes) {
    constexpr int64_t kCachedValues = 1 << 17;  // to encode and write them from the cache
    for (; !fp32_bytes.empty(); first += kCachedValues) {
      const std::string_view part = fp32_bytes.substr(0, kCachedValues * sizeof(float));
      fp32_bytes.remove_prefix(part.size());
      encoded.resize(part.size() / sizeof(float) * bytes_of_one(format));
      if (!encode_floats(format, part, encoded)) {
        refuse(name, " has a value that is not finite in ", stored_name_of(format),
               format == FloatFormat::kF16 ? ". Use --dtype bf16 or fp32" : "");
      }
      file.write_at(offset + first * bytes_of_one(format), encoded);
    }
  }

  void write(int64_t first, std::span<const float> values) {
    write(first, {reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  }
};

// In the order of the file, so that the writes are long.
void write_rearranged(const StoredWeight& ours, const HfTensor& tensor, NumberWriter& writer) {
  const int64_t width = element_count(ours.shape) / ours.shape[0];
  const int64_t height = tensor.ours.size() / width;
  std::vector<int64_t> rows = indices_in({0, height});  // ours, for each of theirs
  for (int64_t row = 0; row < std::ssize(tensor.rows_there); ++row)
    rows.at(tensor.rows_there[row]) = row;
  if (tensor.is_transposed()) {
    for (const Range band : bands_of(width, height)) {
      writer.write(tensor.first + band.begin * height,
                   ours.read_transposed(tensor.ours.begin, width, rows, indices_in(band)));
    }
    return;
  }
  for (const Range band : bands_of(height, width)) {
    const auto some = std::span(rows).subspan(band.begin, band.size());
    writer.write(tensor.first + band.begin * width, ours.read_rows(tensor.ours.begin, width, some));
  }
}

// Writes its header, and sets each tensor's place.
void begin_file(OutputFile& file, StoredTensors& tensors) {
  file.append(lay_out_safetensors(tensors));
  int64_t end = 0;
  for (const auto& [name, tensor] : tensors) end = larger(end, tensor.bytes.end);
  file.expect_size(end);
}

}  // namespace

void write_computed_tensors(const std::filesystem::path& path, const ComputedTensors& tensors,
                            FloatFormat format) {
  StoredTensors stored;
  for (const auto& [name, tensor] : tensors) stored[name] = {stored_name_of(format), tensor.shape};
  OutputFile file(path, OutputFile::Mode::kCreateNew);
  begin_file(file, stored);
  for (const auto& [name, tensor] : tensors)
    NumberWriter{name, format, file, stored[name].bytes.begin}.write(0, tensor.values());
  file.sync();
}

WeightExport::WeightExport(const std::filesystem::path& checkpoint, config::Model model,
                           const ExportChoice& choice, const CarriedTensors& carried,
                           FloatFormat format, int64_t shard_bytes, MergedWeights* merged,
                           BesideDecoder beside)
    : checkpoint_(checkpoint),
      merged_(merged),
      family_(*choice.family),
      format_(format),
      carried_(carried.weights()),
      computed_(std::move(beside.tensors)),
      final_norm_divisor_(beside.final_norm_divisor),
      shard_bytes_(shard_bytes) {
  if (choice.unties) model.set_tie_embeddings(false);
  const PretrainedFolder* names = choice.wrapper == nullptr ? nullptr : carried.folder();
  std::vector<HfPiece> pieces =
      names == nullptr ? hf_pieces(model, family_) : names->pieces_of(model);
  if (family_.mtp.copies_embeddings) add_copies(model, family_, names, pieces);
  std::set<std::string>& keys = beside.keys;
  for (HfPiece& piece : pieces) {
    if (std::string& name = piece.tensors.front().name; !name.empty())
      name.insert(0, beside.decoder_prefix);
    if (choice.unties && piece.key == "head") piece.key = "embedding";
    if (!piece.is_placeholder && !is_merged(piece)) {
      keys.insert(piece.key);
      if (checkpoint_.format_of(piece.key, piece.key_shape) != FloatFormat::kF32)
        refuse(checkpoint.string(), ": ", piece.key, " is not fp32");
    }
    if (piece.mtp_layer < 0 || !choice.drops_mtp) add_piece(std::move(piece));
  }
  for (const auto& [key, tensor] : checkpoint_.tensors()) {
    if (!keys.contains(key) && (merged == nullptr || !merged->is_of_adapter(key)))
      refuse(checkpoint.string(), " has ", key, ", which the model lacks");
  }
  for (const auto& [name, tensor] : computed_)
    add_tensor(name, {stored_name_of(format_), tensor.shape},
               element_count(tensor.shape) * bytes_of_one(format_));
  for (const auto& [name, weight] : carried_) {
    if (weight.blocks) {
      add_tensor(name, {stored_name_of(format_), weight.shape},
                 element_count(weight.shape) * bytes_of_one(format_));
    } else {
      add_tensor(name, weight.entry.tensor(), weight.entry.tensor().bytes.size());
    }
  }
}

void WeightExport::add_tensor(const std::string& name, const StoredTensor& tensor, int64_t bytes) {
  if (shards_.empty() || bytes > room_) {
    shards_.emplace_back();
    room_ = shard_bytes_;
  }
  room_ = larger(0, room_ - bytes);
  bytes_ += bytes;
  shards_.back().tensors.emplace(name, tensor);
}

// The pieces of a fused tensor follow one another, and go where the first does.
void WeightExport::add_piece(HfPiece piece) {
  const HfTensor& tensor = piece.tensors.front();
  require(!tensor.name.empty(), family_.name, " has no name for ", piece.key);
  if (tensor.first == 0) {
    add_tensor(tensor.name, {stored_name_of(format_of(piece)), tensor.stored_shape()},
               element_count(tensor.shape) * bytes_of_one(format_of(piece)));
  }
  std::vector<HfPiece>& pieces = shards_.back().pieces;
  if (tensor.first == 0 || pieces.back().key != piece.key) {
    pieces.push_back(std::move(piece));
    return;
  }
  // The parts of one matrix may be mingled there, so they are written as one.
  HfTensor& whole = pieces.back().tensors.front();
  const int64_t start = std::ssize(whole.rows_there);
  for (const int64_t row : tensor.rows_there) whole.rows_there.push_back(start + row);
  whole.ours.end = tensor.ours.end;
}

// The families that store a selection bias route in fp32, whatever the type of the rest.
FloatFormat WeightExport::format_of(const HfPiece& piece) const {
  const bool in_fp32 = absl::StrContains(piece.key, ".router.") &&
                       absl::c_linear_search(family_.always_has, "router.selection_bias");
  return in_fp32 ? FloatFormat::kF32 : format_;
}

std::string WeightExport::name_of_shard(int64_t index) const {
  return shards() == 1 ? kSingleWeightFile
                       : absl::StrFormat("model-%05d-of-%05d.safetensors", index + 1, shards());
}

void WeightExport::write_piece(const HfPiece& piece, OutputFile& file, int64_t offset) const {
  const HfTensor& tensor = piece.tensors.front();
  const FloatFormat format = format_of(piece);
  const int64_t size = bytes_of_one(format);
  if (piece.is_placeholder) {
    file.write_at(offset, std::string(element_count(tensor.shape) * size, '\0'));
    return;
  }
  NumberWriter writer{tensor.name, format, file, offset};
  StoredWeight ours{{&checkpoint_, piece.key}, piece.key_shape};
  if (is_merged(piece)) ours.in_memory = merged_->values(piece.key);
  if (piece.key == "final_norm" && final_norm_divisor_ != 1) {
    std::vector<float> values = ours.read(tensor.ours);
    for (float& value : values) value /= final_norm_divisor_;
    return writer.write(0, values);
  }
  if (tensor.is_rearranged()) return write_rearranged(ours, tensor, writer);
  if (is_merged(piece))
    return writer.write(tensor.first,
                        ours.in_memory.subspan(tensor.ours.begin, tensor.ours.size()));
  checkpoint_.stream(piece.key, piece.key_shape, tensor.ours, [&](auto fp32_bytes, Range part) {
    writer.write(tensor.first + part.begin, fp32_bytes);
  });
}

// The export declares no quantisation, so codes become numbers.
void WeightExport::write_carried(const StoredWeight& weight, OutputFile& file,
                                 int64_t offset) const {
  if (!weight.blocks) {
    return weight.entry.stream([&](auto bytes, int64_t at) { file.write_at(offset + at, bytes); });
  }
  NumberWriter writer{weight.entry.key, format_, file, offset};
  for (const Range band : bands_of(element_count(weight.shape)))
    writer.write(band.begin, weight.read(band));
}

void WeightExport::write_shard(int64_t index, const std::filesystem::path& folder) const {
  StoredTensors stored = shards_.at(index).tensors;
  OutputFile file(folder / name_of_shard(index), OutputFile::Mode::kCreateNew);
  begin_file(file, stored);
  std::multimap<int64_t, const HfPiece*> by_offset;
  for (const HfPiece& piece : shards_[index].pieces)
    by_offset.emplace(stored[piece.tensors[0].name].bytes.begin, &piece);
  for (const auto& [offset, piece] : by_offset) write_piece(*piece, file, offset);
  for (const auto& [name, tensor] : stored) {
    if (carried_.contains(name)) write_carried(carried_.at(name), file, tensor.bytes.begin);
    if (computed_.contains(name))
      NumberWriter{name, format_, file, tensor.bytes.begin}.write(0, computed_.at(name).values());
  }
  file.sync();
}

void WeightExport::write_index(const std::filesystem::path& folder) const {
  if (shards() == 1) return;
  nlohmann::json index{{"metadata", {{"total_size", bytes_}}}};
  for (int64_t shard = 0; shard < shards(); ++shard) {
    for (const auto& [name, tensor] : shards_[shard].tensors) {
      index["weight_map"][name] = name_of_shard(shard);
    }
  }
  write_atomically(folder / kWeightIndexFile, index.dump(2) + "\n");
}

}  // namespace moiety
