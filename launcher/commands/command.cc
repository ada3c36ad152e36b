#include "launcher/commands/command.h"

#include <getopt.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "runtime/base/error.h"

namespace moiety {

// Abseil's flags are global and cannot repeat, so each command's options go through getopt.
Arguments::Arguments(std::vector<std::string> words, size_t operands,
                     const std::vector<Option>& options) {
  constexpr int kLongOption = 1000;
  constexpr int kPlainWord = 1;
  std::vector<option> table{{"help", no_argument, nullptr, 'h'}};
  for (const Option& each : options) {
    table.push_back({each.name, each.value == nullptr ? no_argument : required_argument, nullptr,
                     kLongOption + static_cast<int>(table.size())});
  }
  table.push_back({});
  std::vector<char*> argv;
  argv.reserve(words.size());
  for (std::string& word : words) argv.push_back(word.data());
  const auto argc = static_cast<int>(argv.size());

  const auto add_plain = [&](const char* word) {
    (operands_.size() < operands ? operands_ : overrides_).emplace_back(word);
  };
  optind = 0;
  for (int code = 0; (code = getopt_long(argc, argv.data(), "-:h", table.data(), nullptr)) != -1;) {
    if (code == ':') refuse(argv[optind - 1], " needs a value");
    if (code == '?') {
      refuse("unknown option ",
             optopt > 0 && optopt < kLongOption ? concat('-', static_cast<char>(optopt))
                                                : argv[optind - 1],
             ". See moiety ", words[0], " --help");
    }
    if (code == kPlainWord) {
      add_plain(optarg);
    } else {
      options_[table[code == 'h' ? 0 : code - kLongOption].name].emplace_back(
          optarg == nullptr ? "" : optarg);
    }
  }
  for (int rest = optind; rest < argc; ++rest) add_plain(argv[rest]);
  complete_ = operands_.size() == operands;
}

std::vector<std::string> Arguments::plain_words() const {
  std::vector<std::string> words = operands_;
  words.insert(words.end(), overrides_.begin(), overrides_.end());
  return words;
}

std::vector<std::string> Arguments::all(const std::string& option) const {
  return has(option) ? options_.at(option) : std::vector<std::string>();
}

std::string Arguments::text(const std::string& option, const std::string& otherwise) const {
  return has(option) ? options_.at(option).back() : otherwise;
}

double Arguments::number(const std::string& option, double otherwise, double least,
                         double most) const {
  double value = otherwise;
  if (has(option) &&
      !(absl::SimpleAtod(text(option, ""), &value) && least <= value && value <= most)) {
    refuse("--", option, " needs a number from ", least, " to ", most, ", not ", text(option, ""));
  }
  return value;
}

int64_t Arguments::integer(const std::string& option, int64_t otherwise, int64_t least,
                           int64_t most) const {
  int64_t value = otherwise;
  if (has(option) &&
      !(absl::SimpleAtoi(text(option, ""), &value) && least <= value && value <= most)) {
    refuse("--", option, " needs a whole number from ", least, " to ", most, ", not ",
           text(option, ""));
  }
  return value;
}

std::string usage_of(const Command& command) {
  std::string usage = concat("moiety ", command.name);
  for (const char* operand : command.operands) usage += concat(" ", operand);
  return usage + (command.options.empty() ? "" : " [options]") + " " + command.further_words;
}

std::string help_for(const Command& command) {
  std::string help =
      concat("Usage: ", usage_of(command), "\n\n", command.summary, "\n\n", command.details, "\n");
  if (!command.options.empty()) help += "\nOptions:\n";
  for (const Option& option : command.options) {
    absl::StrAppendFormat(&help, "  --%-20s %s\n",
                          concat(option.name, " ", option.value == nullptr ? "" : option.value),
                          option.help);
  }
  return help;
}

}  // namespace moiety
