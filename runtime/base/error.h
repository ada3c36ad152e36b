#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace moiety {

// A fault in the user's command, configuration or files. The program exits with status 2.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An object, so that a JSON argument cannot select the `concat` that nlohmann has since 3.11.3.
inline constexpr auto concat = [](const auto&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw InputError(concat(parts...));
}

// Any failure that is not the user's input. The program exits with status 1.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(concat(parts...));
}

// A condition, and the place in the source where it is written.
struct Requirement {
  // NOLINTNEXTLINE(google-explicit-constructor)
  Requirement(bool value, const char* in = __builtin_FILE(), int at = __builtin_LINE())
      : holds(value), file(in), line(at) {}
  // Throws a std::logic_error that gives the place and the stack.
  [[noreturn]] void broken(const std::string& message) const;

  bool holds;
  const char* file;
  int line;
};

// Checks what a caller in the program must guarantee, such as an op's shapes.
template <class... Parts>
void require(Requirement requirement, const Parts&... parts) {
  if (!requirement.holds) requirement.broken(concat(parts...));
}

}  // namespace moiety
