#pragma once

#include <unistd.h>

#include <string>

namespace moiety {

// Owns a file descriptor. It is negative if the call that should have given one failed.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  ~Descriptor() { close(number_); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int number() const { return number_; }
  // A path that stays right when the file, or a folder above it, is renamed.
  std::string path() const { return "/proc/self/fd/" + std::to_string(number_); }

 private:
  int number_;
};

}  // namespace moiety
