#include "launcher/data/web_dataset.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "launcher/data/tar_members.h"
#include "launcher/data/text.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

struct ShardSample {
  std::string key;
  std::vector<TarMember> members;

  int64_t place() const { return members.front().place; }
  std::string_view suffix_of(const TarMember& member) const {
    return std::string_view(member.name).substr(key.size() + 1);
  }
  // By what follows the key, or by its name with or without folders.
  const TarMember* find(const std::string& name) const {
    const auto found = std::ranges::find_if(members, [&](const TarMember& member) {
      return absl::AsciiStrToLower(std::string(suffix_of(member))) == absl::AsciiStrToLower(name) ||
             member.name == name || member.name.ends_with("/" + name);
    });
    return found == members.end() ? nullptr : &*found;
  }
};

// Empty for hidden files, and for those without a dot.
std::string sample_key(const std::string& name) {
  const size_t base = name.rfind('/') + 1;
  const size_t dot = name.find('.', base);
  return dot == base || dot == std::string::npos ? "" : name.substr(0, dot);
}

Modality modality_by_name(const std::string& name) {
  const std::string extension = absl::AsciiStrToLower(name.substr(name.rfind('.') + 1));
  const auto among = [&](std::initializer_list<std::string_view> extensions) {
    return std::ranges::count(extensions, extension) > 0;
  };
  // Those that cannot be decoded are here so that they are refused, and not passed over.
  if (among({"jpg", "jpeg", "png", "pgm", "ppm", "pnm", "webp", "gif", "bmp", "tif", "tiff"})) {
    return Modality::kImage;
  }
  return among({"wav", "flac", "mp3", "ogg", "opus", "m4a"}) ? Modality::kAudio : Modality::kText;
}

std::string caption_of(const TarMember& member) {
  std::string text =
      absl::StrReplaceAll(std::string(checked_text({member.name, member.bytes})), {{"\r\n", "\n"}});
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

// Lists the sample's media where its JSON does not, and gives them a prompt if nothing places them.
void add_unlisted_media(const ShardSample& sample, const RowFields& fields,
                        nlohmann::json& object) {
  const bool placed =
      object.contains(fields.prompt) ||
      (object.contains(fields.text) &&
       std::ranges::any_of(tokens_of(object[fields.text], fields.text, fields), is_mark));
  std::string prompt;
  for (const MediaNames& names : kMediaNames) {
    if (!object.contains(names.list)) {
      for (const TarMember& member : sample.members) {
        if (modality_by_name(member.name) == names.modality) {
          object[names.list].push_back(member.name);
        }
      }
    }
    for (size_t count = object[names.list].size(); count > 0; --count) prompt += names.placeholder;
  }
  if (placed || prompt.empty()) return;
  if (fields.prompt.empty()) refuse("its text has no placeholders, and prompt_field is empty");
  object[fields.prompt] = prompt;
}

JsonRow row_of_sample(const ShardSample& sample, const RowFields& fields) {
  const TarMember* json = sample.find("json");
  nlohmann::json object = nlohmann::json::object();
  if (json != nullptr) {
    object = nlohmann::json::parse(json->bytes, nullptr, false);
    if (!object.is_object()) refuse(json->name, " is not a JSON object, in UTF-8");
  }
  if (const TarMember* text = sample.find("txt");
      text != nullptr && !object.contains(fields.text)) {
    object[fields.text] = caption_of(*text);
  }
  if (const TarMember* label = sample.find("cls"); label != nullptr && fields.label) {
    int64_t number = 0;
    if (!absl::SimpleAtoi(std::string(without_byte_order_mark(label->bytes)), &number)) {
      refuse(label->name, " does not hold the number of a class");
    }
    object["label"] = number;
  }
  if (!object.contains(fields.text) && !object.contains("label") && !object.contains("action")) {
    refuse("it has no .txt, and no .json with \"", fields.text, "\"");
  }
  add_unlisted_media(sample, fields, object);
  JsonRow row = parse_row(object, fields);
  for (MediaFile& file : row.media) {
    const TarMember* member = sample.find(file.name);
    if (member == nullptr) refuse("it has no file ", file.name);
    file.name = member->name;
    file.bytes = member->bytes;
  }
  return row;
}

class WebDataset final : public RowFile {
 public:
  WebDataset(DataFile file, RowFields fields)
      : file_(std::move(file)), fields_(std::move(fields)), is_text_(row_at(0).is_text) {}

  const std::string& name() const override { return file_.name; }
  bool is_text() const override { return is_text_; }

  void each_row(const Visit& visit) const override {
    each_sample(0, [&](const ShardSample& sample) {
      JsonRow row = row_of(sample);
      check_like_first(sample.place(), row);
      if (!row.tokens.empty()) visit(sample.place(), row);
      return true;
    });
  }

  JsonRow row_at(int64_t place) const override { return row_of(sample_at(place)); }
  std::string row_name(int64_t place) const override {
    return concat(name(), ", sample ", sample_at(place).key);
  }

 private:
  JsonRow row_of(const ShardSample& sample) const {
    return naming_row(sample.place(), [&] { return row_of_sample(sample, fields_); });
  }

  ShardSample sample_at(int64_t place) const {
    ShardSample first;
    each_sample(place, [&](const ShardSample& sample) {
      first = sample;
      return false;
    });
    if (first.members.empty()) refuse(name(), " has no samples");
    return first;
  }

  // Until `visit` returns false.
  void each_sample(int64_t place, const std::function<bool(const ShardSample&)>& visit) const {
    ShardSample sample;
    bool goes_on = true;
    each_tar_member(file_, place, [&](TarMember& member) {
      std::string key = sample_key(member.name);
      if (key.empty()) return true;
      if (key != sample.key) {
        goes_on = sample.members.empty() || visit(sample);
        sample = {std::move(key), {}};
      }
      sample.members.push_back(std::move(member));
      return goes_on;
    });
    if (goes_on && !sample.members.empty()) visit(sample);
  }

  DataFile file_;
  RowFields fields_;
  bool is_text_;
};

}  // namespace

std::unique_ptr<RowFile> open_web_dataset(DataFile file, RowFields fields) {
  return std::make_unique<WebDataset>(std::move(file), std::move(fields));
}

}  // namespace moiety
