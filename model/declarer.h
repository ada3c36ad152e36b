#pragma once

#include <string>

#include "runtime/autograd/parameter.h"

namespace moiety {

// Declares the parameters of one part of a model, under its name.
class Declarer {
 public:
  Declarer(ParameterStore& store, float deviation, std::string prefix = "")
      : store_(store), deviation_(deviation), prefix_(std::move(prefix)) {}

  Declarer within(const std::string& part) const {
    return {store_, deviation_, prefix_ + part + "."};
  }

  Parameter& matrix(const char* name, int64_t outputs, int64_t inputs) const {
    return store_.declare({prefix_ + name, {outputs, inputs}, deviation_});
  }
  Parameter& ones(const char* name, int64_t size) const {
    return store_.declare({prefix_ + name, {size}, 0, 1});
  }
  Parameter& zeros(const char* name, int64_t size) const {
    return store_.declare({prefix_ + name, {size}});
  }

 private:
  ParameterStore& store_;
  float deviation_;
  std::string prefix_;
};

}  // namespace moiety
