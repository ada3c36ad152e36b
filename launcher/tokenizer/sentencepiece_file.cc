#include "launcher/tokenizer/sentencepiece_file.h"

#include <set>
#include <unordered_map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "launcher/config/sentencepiece.pb.h"

namespace moiety {
namespace {

using sentencepiece::Piece;

std::string piece_of_byte(int byte) { return absl::StrFormat("<0x%02X>", byte); }

// The earlier the merge that makes a piece, the higher its score.
std::unordered_map<std::string, float> scores_of(const nlohmann::json& merges) {
  std::unordered_map<std::string, float> scores;
  for (const nlohmann::json& merge : merges) {
    const std::string piece = merge.is_array() && merge.size() == 2
                                  ? token_text(merge[0]) + token_text(merge[1])
                                  : absl::StrReplaceAll(token_text(merge), {{" ", ""}});
    scores.emplace(piece, -static_cast<float>(scores.size()));
  }
  return scores;
}

std::string serialized(std::vector<std::string> texts,
                       const std::map<std::string, AddedToken>& added,
                       const nlohmann::json& merges) {
  for (const auto& [text, token] : added) {
    if (token.id >= std::ssize(texts)) texts.resize(token.id + 1);
    texts[token.id] = text;
  }
  // SentencePiece insists on these. Those that are new lie past the tokenizer's own ids.
  std::set<std::string> required{"<unk>"};
  for (int byte = 0; byte < 256; ++byte) required.insert(piece_of_byte(byte));
  for (const std::string& text : required) {
    if (std::ranges::find(texts, text) == texts.end()) texts.push_back(text);
  }
  const auto scores = scores_of(merges);
  sentencepiece::ModelFile file;
  for (const std::string& text : texts) {
    Piece& piece = *file.add_pieces();
    piece.set_text(text);
    piece.set_score(scores.contains(text) ? scores.at(text) : -1e9F);
    if (text.empty()) {
      piece.set_text(absl::StrFormat("[PAD%d]", file.pieces_size() - 1));
      piece.set_type(Piece::UNUSED);
    } else if (required.contains(text)) {
      piece.set_type(text == "<unk>" ? Piece::UNKNOWN : Piece::BYTE);
    } else if (added.contains(text)) {
      piece.set_type(added.at(text).special ? Piece::CONTROL : Piece::USER_DEFINED);
    }
  }
  file.mutable_training()->set_algorithm(sentencepiece::Training::BPE);
  file.mutable_training()->set_byte_fallback(true);
  file.mutable_normalizer()->set_remove_extra_whitespaces(false);
  return file.SerializeAsString();
}

}  // namespace

std::string sentencepiece_file(const Vocabulary& vocabulary) {
  return serialized(vocabulary.pieces, vocabulary.added,
                    vocabulary.file.at("model").value("merges", nlohmann::json()));
}

std::string sentencepiece_file_of_bytes() {
  std::vector<std::string> texts(256);
  for (int byte = 0; byte < 256; ++byte) texts[byte] = piece_of_byte(byte);
  texts[' '] = "\u2581";  // which llama.cpp puts in place of each space
  return serialized(texts, {{"<|endoftext|>", {256, true}}}, {});
}

}  // namespace moiety
