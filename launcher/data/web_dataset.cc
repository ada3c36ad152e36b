#include "launcher/data/row_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "launcher/data/json_text.h"
#include "launcher/data/tar_members.h"
#include "launcher/data/text.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

struct ShardSample {
  std::string key;
  std::vector<TarMember> members;

  int64_t place() const { return members.front().place; }
  // In lower case.
  std::string suffix_of(const TarMember& member) const {
    return absl::AsciiStrToLower(member.name.substr(key.size() + 1));
  }
  // By what follows the key, or by its name with or without folders.
  const TarMember* find(const std::string& name) const {
    const auto found = std::ranges::find_if(members, [&](const TarMember& member) {
      return suffix_of(member) == absl::AsciiStrToLower(name) || member.name == name ||
             member.name.ends_with("/" + name);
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
  // Those that cannot be decoded are here so that they are reported, and not passed over.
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
  const nlohmann::json* text = value_of(object, fields.text);
  const bool placed =
      value_of(object, fields.prompt) != nullptr ||
      (text != nullptr && std::ranges::any_of(tokens_of(*text, fields.text, fields), is_mark));
  std::string prompt;
  for (const MediaNames& names : kMediaNames) {
    if (value_of(object, names.list) == nullptr) {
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

nlohmann::json object_of(const TarMember& member) {
  try {
    nlohmann::json object = parse_json(member.bytes);
    if (!object.is_object()) refuse("it is ", described(object), ", not an object");
    return object;
  } catch (const InputError& error) {
    refuse(member.name, ": ", error.what());
  }
}

JsonRow row_of_sample(const ShardSample& sample, const RowFields& fields) {
  std::vector<const TarMember*> used;
  const auto take = [&](const std::string& name) { return used.emplace_back(sample.find(name)); };
  const TarMember* json = take("json");
  nlohmann::json object = json != nullptr ? object_of(*json) : nlohmann::json::object();
  const auto lacks = [&](const std::string& key) { return value_of(object, key) == nullptr; };
  if (const TarMember* text = lacks(fields.text) ? take("txt") : nullptr) {
    object[fields.text] = caption_of(*text);
  }
  if (const TarMember* label = fields.label ? take("cls") : nullptr) {
    int64_t number = 0;
    if (!absl::SimpleAtoi(std::string(without_byte_order_mark(label->bytes)), &number)) {
      refuse(label->name, " does not hold the number of a class");
    }
    object["label"] = number;
  }
  if (lacks(fields.text) && lacks("label") && lacks("action")) {
    refuse("it has no .txt, and no .json with \"", fields.text, "\"");
  }
  add_unlisted_media(sample, fields, object);
  JsonRow row = parse_row(object, fields);
  for (MediaFile& file : row.media) {
    const TarMember* member = take(file.name);
    if (member == nullptr) refuse("it has no file ", file.name);
    file.name = member->name;
    file.bytes = member->bytes;
  }
  for (const TarMember& member : sample.members) {
    if (std::ranges::count(used, &member) == 0)
      row.unused.push_back("." + sample.suffix_of(member));
  }
  return row;
}

// Refuses a shard in which a sample's files lie apart, or in which a sample has a file twice.
// Shards that were joined may repeat whole samples under one key, and those share suffixes.
class SampleOrder {
 public:
  void check_next(const ShardSample& sample, const std::string& shard) {
    std::set<std::string> suffixes;
    for (const TarMember& member : sample.members) {
      if (suffixes.insert(sample.suffix_of(member)).second) continue;
      refuse(shard, " has ", member.name, " twice in one sample");
    }
    const auto [earlier, is_new] = seen_.emplace(sample.key, suffixes);
    const std::set<std::string>& before = earlier->second;
    if (is_new || std::ranges::find_first_of(suffixes, before) != suffixes.end()) return;
    refuse(shard, " is not sorted: ", sample.members.front().name, " lies apart from ", sample.key,
           ".", *before.begin(), ", but a sample's files must be neighbours. Pack it with tar ",
           "--sort=name");
  }

 private:
  std::unordered_map<std::string, std::set<std::string>> seen_;
};

class WebDataset final : public RowFile {
 public:
  WebDataset(DataFile data, RowFields fields)
      : RowFile(std::move(data)), fields_(std::move(fields)) {
    take_first_row();
  }

 private:
  void each_entry(const VisitEntry& visit) const override {
    SampleOrder order;
    each_sample(0, [&](const ShardSample& sample) {
      order.check_next(sample, name());
      return visit(sample.place(), [&] { return row_of_sample(sample, fields_); });
    });
  }

  JsonRow parse_at(int64_t place) const override {
    return row_of_sample(sample_at(place), fields_);
  }
  std::string name_within(int64_t place) const override { return "sample " + sample_at(place).key; }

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
    each_tar_member(file(), place, [&](TarMember& member) {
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

  RowFields fields_;
};

}  // namespace

std::unique_ptr<RowFile> open_web_dataset(DataFile file, RowFields fields) {
  return std::make_unique<WebDataset>(std::move(file), std::move(fields));
}

}  // namespace moiety
