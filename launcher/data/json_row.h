#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "launcher/media/media_file.h"
#include "runtime/base/error.h"

namespace moiety {

// A modality's keys and placeholder in a row.
struct MediaNames {
  Modality modality;
  const char* list;
  const char* other_list;  // the key that other tools give it
  std::string_view placeholder;
  int32_t mark;  // stands for the placeholder among tokens
};
inline constexpr std::array kMediaNames{
    MediaNames{Modality::kImage, "images", "image", "<image>", -2},
    MediaNames{Modality::kAudio, "audio", "audios", "<audio>", -3}};

inline bool is_mark(int32_t token) { return token < 0; }

struct RowFields {
  std::string text = "text";
  std::string prompt = "prompt";                // empty if prompts are ignored
  bool examples = false;                        // whether rows may have media
  bool label = false;                           // whether the key "label" is read
  bool action = false;                          // and "action"
  std::array<int32_t, 2> media_tokens{-1, -1};  // ids that stand for the placeholders
  std::array<bool, 2> takes{};                  // whether the model takes images, and audio
};

// A string gives its bytes, and a list its ids.
struct JsonRow {
  std::vector<int32_t> tokens;  // the prompt and then the text; a string ends in kEndOfDocument
  // If the row gives them, the target at each token's place, or kernels::kNone. The prompt is then
  // what comes before the first.
  std::vector<int32_t> labels;
  int64_t prompt_length = 0;
  bool has_prompt = false;
  bool is_text = false;
  std::vector<MediaFile> media;  // one for each mark among the tokens, named as the row does
  int32_t label = -1;
  std::vector<float> action;
  std::vector<int32_t> rejected;    // of a pair, as `tokens` has the prompt and the chosen answer
  std::vector<std::string> unused;  // what else it holds, as Findings names that
};

// A row's fault that skipping the row would not mend, so that its whole file is refused.
class FileFault : public InputError {
 public:
  using InputError::InputError;
};

// Any refusal but a FileFault means that the row is malformed.
JsonRow parse_row(const nlohmann::json& object, const RowFields& fields);
// Whether a row has a key that a plain document lacks. A key that holds null still shows which kind
// of table the row is from.
bool is_example(const nlohmann::json& object, const RowFields& fields);
// Null if the key is absent, or holds null as tables write an empty cell.
const nlohmann::json* value_of(const nlohmann::json& object, const std::string& key);

int32_t token_of_id(const nlohmann::json& id, const std::string& key, const RowFields& fields);
// The bytes of a string or the ids of a list, with marks for placeholders if `fields.examples`.
// `key` is for errors.
std::vector<int32_t> tokens_of(const nlohmann::json& value, const std::string& key,
                               const RowFields& fields);

// Finds the files for the marks among the row's tokens.
void read_media(const nlohmann::json& object, const RowFields& fields, JsonRow& row);
void refuse_media(const nlohmann::json& object, const RowFields& fields);

// The files in the order of the marks. `names` has the images and then the clips. If a count is
// wrong, the error calls its list by `list_names`.
std::vector<MediaFile> files_for_marks(std::span<const int32_t> tokens,
                                       const std::array<std::vector<std::string>, 2>& names,
                                       const std::array<const char*, 2>& list_names);

}  // namespace moiety
