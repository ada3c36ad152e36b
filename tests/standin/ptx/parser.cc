#include "tests/standin/ptx/parser.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "runtime/base/portable.h"
#include "tests/standin/core/findings.h"
#include "tests/standin/ptx/steps.h"

namespace moiety::standin::ptx {
namespace {

using Kind = Instruction::Kind;

// Words, and each other character by itself.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { take(); }

  const std::string& next() const { return next_; }

  std::string take() {
    while (true) {
      rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
      if (!rest_.starts_with("//")) break;
      rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    }
    const auto in_word = [](char letter) {
      return isalnum(letter) != 0 ||
             std::string_view("_$%.-").find(letter) != std::string_view::npos;
    };
    const size_t word = std::ranges::find_if_not(rest_, in_word) - rest_.begin();
    const std::string_view token = rest_.substr(0, std::max<size_t>(word, 1));
    if (token.empty() && next_.empty()) report("a kernel's PTX ends too soon");
    rest_.remove_prefix(token.size());
    return std::exchange(next_, std::string(token));
  }

  bool take_if(std::string_view wanted) {
    if (next_ != wanted) return false;
    take();
    return true;
  }

  void skip_past(std::string_view end) {
    while (take() != end) {
    }
  }

 private:
  std::string_view rest_;
  std::string next_;
};

// Drops hints for caches, the default rounding, and what the operands say anyway.
std::string plain_name(const std::string& written) {
  static const std::set<std::string, std::less<>> kIdle{".rn",       ".uni", ".sync", ".aligned",
                                                        ".volatile", ".wb",  ".nc",   ".ca",
                                                        ".cg",       ".cs",  ".v2",   ".v4"};
  std::string name;
  for (size_t first = 0, end = 0; end != std::string::npos; first = end) {
    end = written.find('.', first + 1);
    const std::string_view part = std::string_view(written).substr(first, end - first);
    if (!kIdle.contains(part)) name += part;
  }
  return name;
}

Instruction instruction_named(const std::string& name) {
  static const std::map<std::string, Kind> kScheduled{{"bra", Kind::kBranch},
                                                      {"ret", Kind::kExit},
                                                      {"exit", Kind::kExit},
                                                      {"bar", Kind::kBlockBarrier},
                                                      {"barrier", Kind::kBlockBarrier},
                                                      {"bar.red.or.pred", Kind::kBlockAny},
                                                      {"bar.warp", Kind::kWarpBarrier},
                                                      {"vote.ballot.b32", Kind::kBallot},
                                                      {"shfl.up.b32", Kind::kShuffleUp},
                                                      {"shfl.down.b32", Kind::kShuffleDown},
                                                      {"shfl.bfly.b32", Kind::kShuffleButterfly},
                                                      {"shfl.idx.b32", Kind::kShuffleIndex}};
  if (const auto found = kScheduled.find(name); found != kScheduled.end()) return {found->second};
  for (const auto lookup : {arithmetic_step, memory_step}) {
    if (const Instruction::Step step = lookup(name)) return {Kind::kPlain, step};
  }
  report("the stand-in does not know the instruction ", name, ". Add it in tests/standin/ptx");
}

class Parser {
 public:
  Parser(std::string_view text, const std::vector<std::string_view>& shared_arrays)
      : tokens_(text), shared_arrays_(shared_arrays) {
    int index = 0;
    for (const char* name : {"%tid", "%ntid", "%ctaid", "%nctaid"}) {
      for (const char* axis : {".x", ".y", ".z"}) scopes_.front()[concat(name, axis)] = index++;
    }
    for (const char* name : {"%laneid", "%lanemask_lt", "%lanemask_le"})
      scopes_.front()[name] = index++;
  }

  Kernel parse() {
    read_header();
    while (scopes_.size() > 1) read_statement();
    for (const auto& [index, label] : branches_) kernel_.code[index].offset = labels_.at(label);
    kernel_.code.push_back({Kind::kExit});
    return std::move(kernel_);
  }

 private:
  void read_header() {
    while (!tokens_.take_if("{")) {
      const std::string word = tokens_.take();
      if (word == ".param") kernel_.parameters.push_back(read_variable(kernel_.parameter_bytes));
      if (word == ".maxntid") kernel_.most_threads = std::stoi(tokens_.take());
    }
    scopes_.emplace_back();
  }

  void read_statement() {
    const std::string word = tokens_.take();
    if (word == "{") {
      scopes_.emplace_back();
    } else if (word == "}") {
      scopes_.pop_back();
    } else if (word == ".reg") {
      read_registers();
    } else if (word.starts_with('.')) {
      if (word == ".shared") read_variable(kernel_.shared_bytes);
      if (word == ".local") read_variable(kernel_.local_bytes);
      tokens_.skip_past(";");
    } else if (tokens_.take_if(":")) {
      labels_[word] = std::ssize(kernel_.code);
    } else {
      read_instruction(word);
    }
  }

  // Such as ".align 8 .b8 name[48]". The name then stands for its offset in its space.
  Kernel::Parameter read_variable(int64_t& space_bytes) {
    int64_t bytes = 0;
    while (tokens_.next().starts_with('.')) {
      const std::string word = tokens_.take();
      if (word == ".align") tokens_.take();
      if (isdigit(word.back()) != 0) bytes = std::stoi(word.substr(2)) / 8;
    }
    const int64_t offset = round_up(space_bytes, 16);
    scopes_.back()[tokens_.take()] = constant(offset);
    if (tokens_.take_if("[")) bytes *= std::stoi(tokens_.take());
    space_bytes = offset + bytes;
    return {offset, bytes};
  }

  // Those of a family such as %r<40> get their place when they are first used.
  void read_registers() {
    tokens_.take();  // the type
    do {
      const std::string name = tokens_.take();
      if (tokens_.take_if("<")) {
        families_.insert(name);
      } else {
        scopes_.back()[name] = kernel_.registers++;
      }
    } while (tokens_.take_if(","));
    tokens_.skip_past(";");
  }

  void read_instruction(std::string word) {
    const bool guarded = word == "@";
    const bool guard_value = !(guarded && tokens_.take_if("!"));
    const int guard = guarded ? operand(tokens_.take()) : Instruction::kNoRegister;
    std::string name = plain_name(guarded ? tokens_.take() : word);
    Instruction read;
    if (name == "bra") branches_.emplace_back(kernel_.code.size(), tokens_.take());
    while ((word = tokens_.take()) != ";") {
      if (word == "{" && name.starts_with("mov.")) {
        name.replace(0, 3, read.operands.empty() ? "unpack" : "pack");
      } else if (word == "+") {
        read.offset = std::stoll(tokens_.take());
      } else if (word == "|") {
        read.in_range = operand(tokens_.take());
      } else if (word.find_first_of(",[]{}") != 0) {
        read.operands.push_back(operand(word));
      }
    }
    if (name.find("pack.") != std::string::npos && read.operands.size() != 3) name += " of four";
    const Instruction known = instruction_named(name);
    kernel_.code.push_back({known.kind, known.step, guard, guard_value, std::move(read.operands),
                            read.in_range, read.offset});
  }

  int operand(const std::string& word) {
    if (word.starts_with("0f") || word.starts_with("0d") || word.starts_with("0F") ||
        word.starts_with("0D")) {
      return constant(std::stoull(word.substr(2), nullptr, 16));
    }
    if (isdigit(word.front()) != 0 || word.front() == '-')
      return constant(std::stoull(word, nullptr, 0));
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->find(word); found != scope->end()) return found->second;
    }
    for (const std::string_view declaration : shared_arrays_) {
      if (declaration.find(concat(" ", word, "[")) == std::string_view::npos) continue;
      const Tokens resumed = std::exchange(tokens_, Tokens(declaration));
      read_variable(kernel_.shared_bytes);
      tokens_ = resumed;
      return scopes_.front()[word] = scopes_.back().at(word);
    }
    if (word != "_" && !families_.contains(word.substr(0, word.find_first_of("0123456789")))) {
      report("the stand-in does not know the operand ", word, ". Add it in tests/standin/ptx");
    }
    return scopes_.front()[word] = kernel_.registers++;
  }

  int constant(uint64_t bits) {
    const auto [entry, is_new] = constants_.emplace(bits, kernel_.registers);
    if (is_new) kernel_.constants.push_back({kernel_.registers++, bits});
    return entry->second;
  }

  Tokens tokens_;
  const std::vector<std::string_view>& shared_arrays_;
  Kernel kernel_;
  std::vector<std::map<std::string, int>> scopes_{1};
  std::set<std::string> families_;
  std::map<uint64_t, int> constants_;
  std::map<std::string, int64_t> labels_;
  std::vector<std::pair<size_t, std::string>> branches_;
};

}  // namespace

Kernel parse_kernel(std::string_view text, const std::vector<std::string_view>& shared_arrays) {
  return Parser(text, shared_arrays).parse();
}

}  // namespace moiety::standin::ptx
