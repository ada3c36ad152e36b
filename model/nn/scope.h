#pragma once

#include <string>

#include "runtime/autograd/parameter.h"

namespace moiety {

// Declares the parameters of one part of a model, under its name.
class Declarer {
 public:
  Declarer(ParameterStore& store, float deviation)
      : store_(&store), all_(&store.all()), deviation_(deviation) {}
  // For learning their names and shapes without a device.
  explicit Declarer(std::deque<Parameter>& list) : all_(&list) {}

  Declarer within(const std::string& part) const {
    Declarer inner = *this;
    inner.prefix_ += part + ".";
    return inner;
  }
  // Its matrices start at zero.
  Declarer zeroed() const {
    Declarer other = *this;
    other.deviation_ = 0;
    return other;
  }

  std::string part_name() const { return prefix_.substr(0, prefix_.size() - 1); }
  // How many parameters the whole model has so far.
  int64_t count() const { return std::ssize(*all_); }

  Parameter& matrix(const std::string& name, int64_t outputs, int64_t inputs) const {
    return declare({prefix_ + name, {outputs, inputs}, deviation_});
  }
  Parameter& filled(const std::string& name, int64_t size, double value) const {
    return declare({prefix_ + name, {size}, 0, static_cast<float>(value)});
  }
  Parameter& ones(const std::string& name, int64_t size) const { return filled(name, size, 1); }
  Parameter& zeros(const std::string& name, int64_t size) const { return filled(name, size, 0); }

 private:
  Parameter& declare(ParameterSpec spec) const {
    return store_ != nullptr ? store_->declare(std::move(spec))
                             : all_->emplace_back(Parameter{std::move(spec)});
  }

  ParameterStore* store_ = nullptr;
  std::deque<Parameter>* all_;
  float deviation_ = 0;
  std::string prefix_;
};

}  // namespace moiety
