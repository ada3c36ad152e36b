#include "launcher/tokenizer/tokenizer_files.h"

#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

constexpr std::array kTokenizerFiles{"tokenizer.json",     "tokenizer_config.json",
                                     "tokenizer.model",    "special_tokens_map.json",
                                     "added_tokens.json",  "vocab.json",
                                     "merges.txt",         "chat_template.jinja",
                                     "chat_template.json", "tiktoken.model",
                                     kGenerationSettings};

// Byte-level tokenizers spell a printable Latin-1 byte as itself, and the others from U+0100 up.
nlohmann::json byte_vocabulary() {
  nlohmann::json vocabulary;
  unsigned next_substitute = 0x100;
  for (unsigned byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    const unsigned code = printable ? byte : next_substitute++;
    const std::string letter = code < 0x80 ? std::string(1, static_cast<char>(code))
                                           : std::string{static_cast<char>(0xc0U | code >> 6U),
                                                         static_cast<char>(0x80U | (code & 0x3fU))};
    vocabulary[letter] = byte;
  }
  return vocabulary;
}

std::string byte_tokenizer(bool with_image) {
  auto tokenizer = nlohmann::json::parse(R"({
    "version": "1.0",
    "added_tokens": [{"id": 256, "content": "<|endoftext|>", "special": true, "normalized": false,
                      "single_word": false, "lstrip": false, "rstrip": false}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
                      "use_regex": false},
    "model": {"type": "BPE", "merges": []}})");
  tokenizer["decoder"] = tokenizer["pre_tokenizer"];
  tokenizer["model"]["vocab"] = byte_vocabulary();
  if (with_image) {
    nlohmann::json image = tokenizer["added_tokens"][0];
    image.update({{"id", kImageByte}, {"content", "<image>"}});
    tokenizer["added_tokens"].push_back(image);
    tokenizer["model"]["vocab"].erase("ÿ");
    tokenizer["model"]["vocab"]["<image>"] = kImageByte;
  }
  return tokenizer.dump(2) + "\n";
}

// transformers cannot read JSON that has a byte order mark.
void copy_one(const fs::path& from, const fs::path& to, const fs::path& name) {
  if (std::error_code missing; !fs::exists(from / name) || fs::equivalent(from, to, missing))
    return;
  fs::create_directories((to / name).parent_path());
  const MappedFile file(from / name);
  write_atomically(to / name, name.extension() == ".json" ? without_byte_order_mark(file.bytes())
                                                          : file.bytes());
}

// The module that `reference` starts with, if it is in the folder, and those that it imports there.
void add_module(const fs::path& folder, absl::string_view reference, std::set<fs::path>& names) {
  const fs::path name = std::string(reference.substr(0, reference.find_first_of(". /"))) + ".py";
  if (!fs::is_regular_file(folder / name) || !names.insert(name).second) return;
  const std::string code(MappedFile(folder / name).bytes());
  for (absl::string_view line : absl::StrSplit(code, '\n')) {
    line = absl::StripAsciiWhitespace(line);
    if (absl::ConsumePrefix(&line, "from .")) add_module(folder, line, names);
  }
}

// A tokenizer such as Kimi K2's is Python code, which other programs run.
void add_tokenizer_code(const fs::path& folder, std::set<fs::path>& names) {
  const fs::path path = folder / "tokenizer_config.json";
  if (!fs::exists(path)) return;
  const auto settings = nlohmann::json::parse(MappedFile(path).bytes(), nullptr, false);
  const nlohmann::json::json_pointer classes("/auto_map/AutoTokenizer");
  if (!settings.contains(classes)) return;
  for (const nlohmann::json& each : settings[classes]) {
    if (each.is_string()) add_module(folder, each.get<std::string>(), names);
  }
}

// Of the files that a folder may have, from there.
std::set<fs::path> travelling_names(const fs::path& folder) {
  std::set<fs::path> names(kTokenizerFiles.begin(), kTokenizerFiles.end());
  const fs::path templates = "additional_chat_templates";
  std::error_code missing;
  for (const fs::path& path : fs::directory_iterator(folder / templates, missing)) {
    if (path.extension() == ".jinja") names.insert(templates / path.filename());
  }
  add_tokenizer_code(folder, names);
  return names;
}

}  // namespace

void copy_tokenizer_files(const fs::path& from, const fs::path& to) {
  for (const fs::path& name : travelling_names(from)) copy_one(from, to, name);
}

std::vector<fs::path> tokenizer_files_in(const fs::path& folder) {
  std::set<fs::path> names = travelling_names(folder);
  names.erase(kGenerationSettings);
  names.insert("config.json");
  std::vector<fs::path> files;
  for (const fs::path& name : names) {
    if (fs::exists(folder / name)) files.push_back(folder / name);
  }
  return files;
}

fs::path kept_tokenizer(const fs::path& run_folder) {
  return fs::absolute(run_folder / "tokenizer");
}

void keep_tokenizer(const config::Model& model, const fs::path& run_folder) {
  const std::string& from = model.has_tokenizer() ? model.tokenizer() : model.pretrained();
  if (from.empty()) return;
  if (!model.pretrained().empty()) {
    copy_one(model.pretrained(), kept_tokenizer(run_folder), kGenerationSettings);
  }
  copy_tokenizer_files(from, kept_tokenizer(run_folder));
  // The family has a say in how transformers, and so moiety-tokenize, reads the other files.
  if (model.has_tokenizer()) copy_one(from, kept_tokenizer(run_folder), "config.json");
}

void write_byte_tokenizer(const fs::path& folder, bool with_image) {
  write_atomically(folder / "tokenizer.json", byte_tokenizer(with_image));
}

bool has_byte_tokenizer(const fs::path& folder) {
  const fs::path path = folder / "tokenizer.json";
  if (!fs::exists(path)) return false;
  const MappedFile file(path);
  return file.bytes() == byte_tokenizer(false) || file.bytes() == byte_tokenizer(true);
}

}  // namespace moiety
