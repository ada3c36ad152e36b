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

// Checks what a caller in the program must guarantee, such as an op's shapes.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw std::logic_error(concat(parts...));
}

}  // namespace moiety
