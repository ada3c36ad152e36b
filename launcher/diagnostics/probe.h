#pragma once

#include <array>
#include <nlohmann/json.hpp>

#include "launcher/job/local_model.h"
#include "model/nn/hooks.h"

namespace moiety {

// Looks into forward passes, and sums up what all ranks saw. docs/monitoring.md has the figures.
class Probe final : public ForwardHooks {
 public:
  using Json = nlohmann::ordered_json;

  // `sequences` is the count over all ranks.
  Probe(const config::Run& run, const LocalModel& model, double sequences);

  void on_activations(const std::string& site, const std::function<Tensor()>& compute,
                      const Tensor& modalities) override;
  void on_encoded(const std::string& site, const Tensor& features, Modality modality) override;
  void on_cross_attention(const std::string& site, const CrossAttention& attention) override;
  void on_routing(Tape& tape, const Pass& pass, const Routed& routed) override;
  LossTerm diversity_term(int layer) override;

  // All ranks call this together.
  void add_figures(Json& line) const;

 private:
  // Offsets into the sums of one MoE layer.
  enum RouterSum : uint8_t { kTokenSum, kEntropySum, kSimilaritySum, kLoadSums };

  int64_t sums_per_router() const { return kLoadSums + kModalities * experts_; }
  void add_histograms(const std::string& site, const Tensor& values,
                      const std::vector<int32_t>& kinds);
  Json router_figures(std::span<const double> sums) const;
  Json all_router_figures() const;

  const config::Run& run_;
  const World& world_;
  int64_t experts_;
  double sequences_;
  // By site, in the order of the pass.
  Json activations_ = Json::object(), maps_ = Json::object(), gates_ = Json::object();
  std::vector<double> router_sums_;
  Tensor similarities_;
};

}  // namespace moiety
