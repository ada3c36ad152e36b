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
    return with(&Scope::prefix_, part.empty() ? prefix_ : prefix_ + part + ".");
  }
  // Its matrices start at zero.
  Scope zeroed() const { return with(&Scope::deviation_, 0.0F); }
  // Its matrices are those inside a block.
  Scope hidden() const { return with(&Scope::hidden_, true); }
  // It has each parameter once for every expert of this MoE layer.
  Scope of_experts(int32_t count, int layer) const {
    return with(&Scope::placement_, {.experts = count, .layer = layer});
  }
  // Its parameters are fetched and released together.
  Scope as_next_unit() const { return with(&Scope::unit_, ++model_->last_unit); }

  std::string name() const { return prefix_.substr(0, prefix_.size() - 1); }
  int unit() const { return unit_; }

  Parameter& matrix(const std::string& name, int64_t outputs, int64_t inputs) const {
    Parameter& declared = declare(name, {outputs, inputs}, deviation_, 0);
    declared.hidden = hidden_;
    return declared;
  }
  Parameter& filled(const std::string& name, int64_t size, double value) const {
    return declare(name, {size}, 0, static_cast<float>(value));
  }
  Parameter& ones(const std::string& name, int64_t size) const { return filled(name, size, 1); }
  Parameter& zeros(const std::string& name, int64_t size) const { return filled(name, size, 0); }

  // fp32, with random values between two.
  Parameter& uniform(const std::string& name, Shape shape, double least, double most) const {
    Parameter& declared = declare(name, std::move(shape), static_cast<float>(most - least) / 2,
                                  static_cast<float>(most + least) / 2);
    declared.uniform = declared.always_fp32 = true;
    return declared;
  }
  // The weight of a norm that starts without scaling.
  Parameter& norm(const std::string& name, int64_t size, bool zero_centered) const {
    Parameter& declared = filled(name, size, zero_centered ? 0 : 1);
    declared.zero_centered = zero_centered;
    return declared;
  }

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

  template <class T>
  Scope with(T Scope::* member, T value) const {
    Scope inner = *this;
    inner.*member = std::move(value);
    return inner;
  }
  Parameter& declare(const std::string& name, Shape shape, float deviation, float constant) const {
    return store_->declare({.name = prefix_ + name,
                            .shape = std::move(shape),
                            .deviation = deviation,
                            .constant = constant,
                            .placement = placement_,
                            .unit = unit_});
  }

  ParameterStore* store_;
  float deviation_;
  std::string prefix_;
  Placement placement_;
  int unit_ = 0;
  bool hidden_ = false;
  std::shared_ptr<WholeModel> model_ = std::make_shared<WholeModel>();
};

}  // namespace moiety
