#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "parallel/comm/world.h"

namespace moiety {

struct Option {
  const char* name;
  const char* value;  // what to call its value in the help, or null if it takes none
  const char* help;
};

// A command line: `moiety COMMAND operand... [--option value]... [key=value]...`, in any order.
class Arguments {
 public:
  Arguments(std::vector<std::string> words, size_t operands, const std::vector<Option>& options);

  const std::string& operand(size_t index) const { return operands_.at(index); }
  const std::vector<std::string>& overrides() const { return overrides_; }
  // Both together, for a command that takes any number of operands.
  std::vector<std::string> plain_words() const;
  bool has(const std::string& option) const { return options_.contains(option); }
  bool complete() const { return complete_; }

  // The value from each time that the option was given.
  std::vector<std::string> all(const std::string& option) const;
  std::string text(const std::string& option, const std::string& otherwise) const;
  // Refuses anything but a number from `least` to `most`.
  double number(const std::string& option, double otherwise, double least, double most) const;
  int64_t integer(const std::string& option, int64_t otherwise, int64_t least, int64_t most) const;

 private:
  std::vector<std::string> operands_;
  std::vector<std::string> overrides_;
  std::map<std::string, std::vector<std::string>> options_;
  bool complete_ = false;
};

struct Command {
  const char* name;
  std::vector<const char*> operands;
  const char* summary;
  const char* details;
  std::vector<Option> options;
  void (*run)(World& world, const Arguments& arguments);
  const char* further_words = "[key=value ...]";
};

std::string usage_of(const Command& command);
std::string help_for(const Command& command);

// The --ranks of `moiety train`.
std::optional<int> ranks_asked_for(const Arguments& arguments);

// In the order in which the help lists them.
const std::vector<Command>& all_commands();

}  // namespace moiety
