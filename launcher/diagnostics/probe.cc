#include "launcher/diagnostics/probe.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "launcher/diagnostics/histogram.h"
#include "model/config/architecture.h"
#include "model/config/expert_sets.h"
#include "runtime/kernels/team.h"
#include "runtime/math/arithmetic.h"

namespace moiety {
namespace {

constexpr const char* kProbing = "gathering diagnostics";
constexpr int64_t kMostMapQueries = 64;
constexpr int64_t kMostMapKeys = 1024;

std::vector<float> floats_of(const Tensor& tensor) {
  return ops::converted(tensor, DType::kF32).to_host<float>();
}

std::vector<int32_t> modalities_of_rows(const Tensor& modalities, int64_t rows) {
  return modalities.defined() ? modalities.to_host<int32_t>() : std::vector<int32_t>(rows);
}

double total_of(std::span<const double> values) {
  return std::reduce(values.begin(), values.end());
}

std::vector<double> shares_of(std::span<const double> values) {
  const double total = total_of(values);
  std::vector<double> shares;
  for (const double value : values) shares.push_back(total > 0 ? value / total : 0);
  return shares;
}

double entropy_of(std::span<const double> values) {
  double entropy = 0;
  for (const double share : shares_of(values)) entropy -= share > 0 ? share * std::log(share) : 0;
  return entropy;
}

// One query's weights, as the mean over heads.
std::vector<double> weights_of_query(const ForwardHooks::CrossAttention& attention, int64_t row,
                                     std::span<const float> keys) {
  const std::vector<float> query = floats_of(attention.queries.slice({row, row + 1}));
  const Heads& heads = attention.heads;
  const int64_t width = attention.keys.width();
  std::vector<double> mean(keys.size() / width);
  std::vector<double> scores(mean.size());
  for (int64_t head = 0; head < heads.queries; ++head) {
    const float* own = query.data() + head * heads.size;
    const float* key = keys.data() + head / (heads.queries / heads.keys) * heads.size;
    for (int64_t index = 0; index < std::ssize(scores); ++index) {
      scores[index] =
          attention.scale * std::inner_product(own, own + heads.size, key + index * width, 0.0);
    }
    const double top = std::ranges::max(scores);
    for (double& score : scores) score = std::exp(score - top);
    std::ranges::transform(mean, shares_of(scores), mean.begin(), [&](double sum, double share) {
      return sum + share / static_cast<double>(heads.queries);
    });
  }
  return mean;
}

}  // namespace

Probe::Probe(const config::Run& run, const LocalModel& model, double sequences)
    : run_(run),
      world_(model.world()),
      experts_(router_outputs(run.model())),
      sequences_(sequences),
      router_sums_(model.group.layers() * sums_per_router()),
      similarities_(Tensor::zeros(model.store.device(), DType::kF64, {model.group.layers()})) {
  // The learned scalars and short vectors that open or mix branches.
  for (const Parameter& parameter : model.store.all()) {
    for (const char* ending : {".cross_attention.gate", ".scale", ".beta", ".mixture"}) {
      if (parameter.name.ends_with(ending) && !parameter.of_experts() && parameter.held)
        gates_[parameter.name] = floats_of(parameter.value());
    }
  }
}

void Probe::on_activations(const std::string& site, const std::function<Tensor()>& compute,
                           const Tensor& modalities) {
  if (!run_.diagnostics().activations()) return;
  const Tensor values = compute();
  add_histograms(site, values, modalities_of_rows(modalities, values.rows()));
}

void Probe::on_encoded(const std::string& site, const Tensor& features, Modality modality) {
  add_histograms(site, features, std::vector(features.rows(), static_cast<int32_t>(modality)));
}

void Probe::add_histograms(const std::string& site, const Tensor& values,
                           const std::vector<int32_t>& kinds) {
  if (!run_.diagnostics().activations() || values.size() == 0) return;
  const std::vector<float> all = floats_of(values);
  std::array<Histogram, kModalities> histograms;
  for (int64_t row = 0; row < values.rows(); ++row) {
    histograms.at(kinds[row]).add(std::span(all).subspan(row * values.width(), values.width()));
  }
  for (int kind = 0; kind < kModalities; ++kind) {
    if (histograms.at(kind).empty()) continue;
    histograms.at(kind).merge_into(activations_[site][name_of(static_cast<Modality>(kind))]);
  }
}

void Probe::on_cross_attention(const std::string& site, const CrossAttention& attention) {
  if (!run_.diagnostics().attention_maps() || maps_.contains(site)) return;
  std::vector<std::vector<double>> map;
  std::optional<int64_t> first_key;  // the spans of one document share it
  size_t width = 0;
  for (const Span& span : attention.spans) {
    if (span.keys.size() == 0 || span.queries.size() == 0) continue;
    if (first_key.value_or(span.keys.begin) != span.keys.begin) break;
    first_key = span.keys.begin;
    const std::vector<float> keys = floats_of(attention.keys.slice(span.keys));
    for (int64_t row = span.queries.begin;
         row < span.queries.end && std::ssize(map) < kMostMapQueries; ++row) {
      width = std::max(width, map.emplace_back(weights_of_query(attention, row, keys)).size());
    }
  }
  for (std::vector<double>& row : map) row.resize(std::min<size_t>(width, kMostMapKeys));
  if (!map.empty()) maps_[site]["weights"] = map;
}

void Probe::on_routing(Tape& /*tape*/, const Pass& pass, const Routed& routed) {
  const ops::Routing& routing = routed.routing;
  const std::vector<float> scores = routing.scores.to_host<float>();
  const std::vector<int32_t> choices = routing.choices.to_host<int32_t>();
  const std::vector<int32_t> kinds = modalities_of_rows(pass.modalities, routing.scores.rows());
  const auto sums = std::span(router_sums_).subspan(routed.layer * sums_per_router());
  const int64_t k = routing.options.k;
  for (int64_t token = 0; token < routing.scores.rows(); ++token) {
    const auto own = scores.begin() + token * experts_;
    sums[kTokenSum] += 1;
    sums[kEntropySum] += entropy_of(std::vector<double>(own, own + experts_));
    for (const int32_t expert : std::span(choices).subspan(token * k, k)) {
      if (expert != kernels::kNone) sums[kLoadSums + kinds[token] * experts_ + expert] += 1;
    }
  }
}

LossTerm Probe::diversity_term(int layer) {
  return {similarities_.slice({layer, layer + 1}), 1 / std::max(1.0, sequences_)};
}

Probe::Json Probe::router_figures(std::span<const double> sums) const {
  Json by_modality = Json::object();
  std::vector<double> load(experts_);
  for (int kind = 0; kind < kModalities; ++kind) {
    const auto own = sums.subspan(kLoadSums + kind * experts_, experts_);
    if (total_of(own) > 0) by_modality[name_of(static_cast<Modality>(kind))] = shares_of(own);
    std::ranges::transform(load, own, load.begin(), std::plus<>());
  }
  double spread = 0;
  int64_t dead = 0;
  for (const Range set : expert_sets(run_.model())) {
    const auto own =
        std::span(load).subspan(set.begin, set.size() - run_.model().experts().identity());
    const double mean = total_of(own) / static_cast<double>(own.size());
    if (mean == 0) continue;
    spread = std::max(spread, (std::ranges::max(own) - std::ranges::min(own)) / mean);
    dead += std::ranges::count_if(own, [&](double rows) {
      return rows == 0 || rows < run_.diagnostics().dead_share() * mean;
    });
  }
  Json figures{{"entropy", sums[kEntropySum] / sums[kTokenSum]},
               {"load_entropy", entropy_of(load)},
               {"load", shares_of(load)},
               {"load_spread", spread},
               {"dead_experts", dead},
               {"load_by_modality", by_modality}};
  if (run_.model().router().top_k() > 1) figures["expert_similarity"] = sums[kSimilaritySum];
  return figures;
}

Probe::Json Probe::all_router_figures() const {
  std::vector<double> sums = router_sums_;
  int64_t first = 0;
  for (const double value : similarities_.to_host<double>()) {
    sums[first + kSimilaritySum] = value;
    first += sums_per_router();
  }
  world_.sum(sums, kProbing);
  Json routers = Json::array();
  for (int layer = 0; layer < run_.model().layers(); ++layer) {
    if (!is_moe_layer(run_.model(), layer)) continue;
    Json figures = Json::object({{"layer", layer}});
    figures.update(router_figures(std::span(sums).subspan(routers.size() * sums_per_router())));
    routers.push_back(figures);
  }
  return routers;
}

void Probe::add_figures(Json& line) const {
  // Ranks may have seen different sites. Maps are large, so only their names go to everyone.
  Json own{{"activations", activations_}, {"gates", gates_}, {"maps", Json::array()}};
  for (const auto& [site, map] : maps_.items()) own["maps"].push_back(site);
  std::string packed;
  Json::to_cbor(own, packed);  // unlike text, it keeps what is not finite
  Json sums = Json::object();
  Json maps = Json::object();
  for (const std::string& each : world_.gather_to_all(packed, kProbing)) {
    const Json theirs = Json::from_cbor(each);
    for (const auto& [name, values] : theirs["gates"].items()) line["gates"][name] = values;
    for (const Json& site : theirs["maps"]) maps[site.get<std::string>()] = nullptr;
    for (const auto& [site, kinds] : theirs["activations"].items()) {
      for (const auto& [kind, stored] : kinds.items())
        Histogram(stored).merge_into(sums[site][kind]);
    }
  }
  for (const auto& [site, kinds] : sums.items()) {
    for (int kind = 0; kind < kModalities; ++kind) {
      const char* name = name_of(static_cast<Modality>(kind));
      if (kinds.contains(name)) line["activations"][site][name] = Histogram(kinds[name]).figures();
    }
  }
  if (!sums.empty()) line["histogram_edges"] = Histogram::edges();
  for (const auto& [site, unused] : maps.items()) {
    line["attention_maps"][site] =
        Json::parse(world_.first_text(maps_.contains(site) ? maps_[site].dump() : "", kProbing));
  }
  if (!router_sums_.empty()) line["routers"] = all_router_figures();
}

}  // namespace moiety
