#pragma once

#include <memory>

#include "model/nn/rope.h"
#include "runtime/autograd/parameter.h"

namespace moiety {

// A parameter scope: declares the parameters of one part of a model, under its name.
class Scope {
 public:
  Scope(ParameterStore& store, double deviation)
      : store_(&store), deviation_(static_cast<float>(deviation)) {}

  Scope within(const std::string& part) const {
    return with([&](Scope& inner) { inner.prefix_ += part.empty() ? "" : part + "."; });
  }
  // Its matrices start at zero.
  Scope zeroed() const {
    return with([](Scope& inner) { inner.deviation_ = 0; });
  }
  // It has each parameter once for every expert.
  Scope of_experts(int32_t count) const {
    return with([&](Scope& inner) { inner.experts_ = count; });
  }
  // Its parameters are fetched and released together.
  Scope as_next_unit() const {
    return with([](Scope& inner) { inner.unit_ = ++inner.model_->last_unit; });
  }

  std::string name() const { return prefix_.substr(0, prefix_.size() - 1); }
  int unit() const { return unit_; }

  Parameter& matrix(const std::string& name, int64_t outputs, int64_t inputs) const {
    return declare(name, {outputs, inputs}, deviation_, 0);
  }
  Parameter& filled(const std::string& name, int64_t size, double value) const {
    return declare(name, {size}, 0, static_cast<float>(value));
  }
  Parameter& ones(const std::string& name, int64_t size) const { return filled(name, size, 1); }
  Parameter& zeros(const std::string& name, int64_t size) const { return filled(name, size, 0); }

  int next_moe_layer() const { return model_->moe_layers++; }
  std::shared_ptr<const Rope> rope(const RopeSpec& spec) const {
    for (const auto& known : model_->ropes) {
      if (known->spec() == spec) return known;
    }
    return model_->ropes.emplace_back(std::make_shared<Rope>(spec));
  }

 private:
  struct WholeModel {
    int last_unit = 0;
    int moe_layers = 0;
    std::vector<std::shared_ptr<const Rope>> ropes;
  };

  Scope with(const std::function<void(Scope&)>& change) const {
    Scope inner = *this;
    change(inner);
    return inner;
  }
  Parameter& declare(const std::string& name, Shape shape, float deviation, float constant) const {
    return store_->declare({.name = prefix_ + name,
                            .shape = std::move(shape),
                            .deviation = deviation,
                            .constant = constant,
                            .placement = {experts_},
                            .unit = unit_});
  }

  ParameterStore* store_;
  float deviation_;
  std::string prefix_;
  int32_t experts_ = 0;
  int unit_ = 0;
  std::shared_ptr<WholeModel> model_ = std::make_shared<WholeModel>();
};

}  // namespace moiety
